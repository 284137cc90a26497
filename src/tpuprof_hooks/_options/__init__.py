"""Options: read as people give them, and checked once."""
