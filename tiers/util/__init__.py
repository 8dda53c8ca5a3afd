"""Threads, deadlines, URLs and other helpers that know nothing of tiers."""
