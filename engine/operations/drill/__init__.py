"""Tests recovery: a timed restore from each tier, or a training script that is stopped and resumed."""
