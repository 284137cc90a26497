"""Plumbing that knows nothing of profiling."""
