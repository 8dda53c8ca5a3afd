"""Real training on two nodes and four tiers, under random faults. `test_soak.py` tells the story."""
