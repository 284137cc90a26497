"""Watching the whole run: its pace, its stalls and its slowdowns."""
