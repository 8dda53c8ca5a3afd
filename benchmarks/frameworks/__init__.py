"""Compares tierctl with the checkpoints of training frameworks. Each runs in its own test environment."""
