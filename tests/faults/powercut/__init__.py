"""Power cuts, replayed: `strace` records, `replay` interprets, `disk` cuts, and `inspection` judges."""
