"""What a restore into a live state reports to the Checkpointer."""

from typing import NamedTuple

from tierctl.engine.state.flatten.parameters import Baseline


class Outcome(NamedTuple):
    """The result of filling a state. The lists are as in `Restored`, and are the same on all ranks."""

    baseline: Baseline
    missing: list[str]
    unexpected: list[str]
    resized: list[str]
    renamed: dict[str, str]
    """The entries of `rename` that were applied."""

    def __getattr__(self, name: str) -> object:
        return getattr(self.baseline, name)
