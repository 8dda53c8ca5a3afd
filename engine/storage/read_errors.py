"""Turns the failures of a read from several tiers into one error."""

from tierctl.errors import Corrupt, Denied, Error, Frozen, Missing, NewerFormat, Unreachable


class OnAnotherNode(Unreachable):
    """The copy is one node's share, and the part is on another node. That is not a fault of the copy."""


def combined_error(step: int, failures: list[Error]) -> Error:
    """One error for the failures of all tiers. One that may be temporary takes precedence over Corrupt."""
    present = [error for error in failures if not isinstance(error, Missing)]
    relevant = [error for error in present if not isinstance(error, OnAnotherNode)] or present or failures
    kinds = (Frozen, Unreachable, Denied, NewerFormat, Corrupt)
    kind = next((kind for kind in kinds if any(isinstance(error, kind) for error in relevant)), Missing)
    return kind(f"step {step} cannot be read: {'; '.join(map(str, relevant))}")
