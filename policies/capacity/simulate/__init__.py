"""Simulates a run under a policy, with the real scheduler and a simulated clock."""
