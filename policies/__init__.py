"""The policy, and the decisions that follow from it, as pure functions over plain values."""
