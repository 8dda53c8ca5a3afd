"""The documents that are stored on a tier."""
