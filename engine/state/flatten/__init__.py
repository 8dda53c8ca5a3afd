"""Turns a live state into a tree of plain data and a list of tensors."""
