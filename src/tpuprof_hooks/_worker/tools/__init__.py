"""The results that a ProfileRequest can ask for by name."""
