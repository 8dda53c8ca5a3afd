"""Plays a policy through the real planner on a simulated clock."""
