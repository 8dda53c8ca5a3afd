"""Collectives, heartbeats and RPC between a job's ranks. None runs on the training's process group."""
