"""Rehearses recovery: a timed restore from each tier, and a training script that is stopped and resumed."""
