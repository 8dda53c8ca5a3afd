"""Replaces Lightning's loops, so that a run resumes exactly in the middle of an epoch."""
