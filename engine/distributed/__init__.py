"""Collectives, heartbeats and RPC between a job's ranks. They use neither torch nor the training's group."""
