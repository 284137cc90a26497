"""The events that probes write, and what is stored of them in a capture."""
