"""Converts between a training state and the parts of a checkpoint. Everything here imports torch."""
