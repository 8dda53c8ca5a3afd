"""Formats the results of the larger commands as tables and as JSON."""
