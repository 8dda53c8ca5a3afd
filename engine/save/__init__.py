"""Stages each checkpoint, and commits it across the ranks."""
