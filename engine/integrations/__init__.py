"""Adapters for training frameworks, one each. Users import them as `tierctl.integrations.NAME`."""
