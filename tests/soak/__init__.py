"""The soak test: real training on two nodes and four tiers, under random faults.

`runner` runs the rounds, `faults` injects one fault in each, `scanner` lists what is stored, and `auditor`
checks that tierctl has lost nothing. `cluster` runs the processes, and `trainer` is the program of a rank.
"""
