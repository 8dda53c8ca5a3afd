"""Matches a checkpoint with a live state, reshards it, and loads it."""
