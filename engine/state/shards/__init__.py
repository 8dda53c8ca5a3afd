"""Describes which region of a tensor each rank holds, and which ranks hold the same region."""
