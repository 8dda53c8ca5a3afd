"""The Checkpointer: its lifecycle, its save schedule, and preemption."""
