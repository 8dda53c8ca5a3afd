"""Streams, pinned memory and waits with a timeout on GPUs and other accelerators."""
