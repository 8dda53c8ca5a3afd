"""Writes a checkpoint in the formats of other tools, a few tensors at a time."""
