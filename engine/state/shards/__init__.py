"""The regions of a tensor that each rank holds, and the groups of ranks that hold the same."""
