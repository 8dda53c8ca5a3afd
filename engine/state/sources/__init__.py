"""Reads checkpoints in other tools' formats, and presents them to a restore as a tree and its tensors."""
