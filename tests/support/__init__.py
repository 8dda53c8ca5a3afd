"""Fixtures, servers and helpers that the tests share."""
