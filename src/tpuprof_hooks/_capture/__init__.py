"""Driving the native profilers, and observing the host while they record."""
