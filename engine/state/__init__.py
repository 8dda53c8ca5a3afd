"""Everything that handles tensors, and so imports torch."""
