"""Checkpoints that are folders, which other code writes and reads."""
