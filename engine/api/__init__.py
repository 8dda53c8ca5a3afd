"""The Checkpointer: its public calls, its save schedule, preemption and shutdown.

Start reading at `checkpointer`. A save continues in `engine.save`, and a restore in `engine.load`.
"""
