"""Compares tierctl with its peers (other checkpointers) and with the machine's limits.

Only ratios within one run are meaningful.
"""
