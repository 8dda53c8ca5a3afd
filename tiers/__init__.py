"""Bytes, and where they lie."""
