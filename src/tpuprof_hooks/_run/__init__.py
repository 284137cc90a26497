"""Wires one block or `fit` together, and takes it apart."""
