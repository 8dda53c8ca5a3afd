"""Turns a YAML file or a dict into a Policy."""
