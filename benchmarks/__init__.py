"""tierctl beside its peers and the machine's limits. Only ratios within one run mean anything."""
