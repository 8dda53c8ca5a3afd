"""Selects the checkpoint to restore, and falls back to another if it cannot be read."""
