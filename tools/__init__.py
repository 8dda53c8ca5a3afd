"""The tierctl command."""
