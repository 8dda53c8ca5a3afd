"""What a TieredTrainer keeps in mind during one call of `train`."""

from typing import Any

from tierctl.engine.api.checkpointer import Checkpointer
from tierctl.engine.api.handle import Handle
from tierctl.engine.integrations.scores import BestScores
from tierctl.engine.load.loader import Restored
from tierctl.engine.state.flatten.rng import RNG
from tierctl.policies.planning.lineage import Name
from tierctl.tiers.format.manifest import Metrics


class _HeldRNG(RNG):
    """Skipping data draws random numbers, so the Trainer sets the generators only after that."""

    held: dict[str, Any] | None = None

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.held = state

    def release(self) -> None:
        if self.held is not None:
            super().load_state_dict(self.held)


class Training:
    """It is the same on all ranks."""

    def __init__(self, ckpt: Checkpointer) -> None:
        self.ckpt = ckpt
        self.podium = BestScores(ckpt.policy)
        self.rng = _HeldRNG()
        self.start_from: Name | None = None
        self.loader: Any = None
        self.prepared: Any = None
        self.step = 0
        self.has_asked = True
        """Whether `due` has been asked at this step."""
        self.scores: Metrics = {}
        """Of the weights as they are."""
        self.checkpoint: Handle | Restored | None = None
        """The one that has the weights as they are."""
        self.writes: list[tuple[int, int]] | None = None
        """As `train` left them, by which other weights that are loaded afterwards show."""
        self.owes_save = False
        self.cut_short = False
        """Whether a signal ends the epoch before its time."""

    def at(self, step: int) -> "Training":
        if step != self.step:
            self.step, self.has_asked, self.scores, self.checkpoint = step, False, {}, None
        return self
