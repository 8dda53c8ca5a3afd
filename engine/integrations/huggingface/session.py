"""The state of a TieredTrainer during one call of `train`."""

from typing import Any

from tierctl.engine.api.handle import Handle
from tierctl.engine.integrations.imported import ResumingCheckpointer
from tierctl.engine.integrations.scores import BestScores
from tierctl.engine.load.loader import Restored
from tierctl.engine.state.flatten.rng import RNG
from tierctl.policies.planning.lineage import Name
from tierctl.tiers.format.manifest import Metrics


class _HeldRNG(RNG):
    """An RNG that applies its restored state only on `release`.

    On a resume, the Trainer draws random numbers while it skips batches, so the generators must be set after
    that.
    """

    held: dict[str, Any] | None = None

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.held = state

    def release(self) -> None:
        if self.held is not None:
            super().load_state_dict(self.held)


class TrainSession:
    """The state of one call of `train`. It is the same on all ranks."""

    def __init__(self, ckpt: ResumingCheckpointer) -> None:
        self.ckpt = ckpt
        self.best_scores = BestScores(ckpt.policy)
        self.rng = _HeldRNG()
        self.start_from: Name | None = None
        self.is_imported = False
        """Whether training has resumed from a plain Trainer's checkpoint on the tiers."""
        self.loader: Any = None
        self.prepared: Any = None
        self.step = 0
        self.has_checked_due = True
        """Whether `ckpt.due` has been called at this step."""
        self.scores: Metrics = {}
        """The evaluation scores of the current weights."""
        self.checkpoint: Handle | Restored | None = None
        """The checkpoint that holds the current weights, if there is one."""
        self.final_versions: list[tuple[int, int]] | None = None
        """The parameters' ids and versions after `train`, to detect weights that are loaded later."""
        self.save_is_pending = False
        self.cut_short = False
        """Whether a signal has stopped training in the middle of an epoch."""

    def at(self, step: int) -> "TrainSession":
        """Moves to `step`. If the step has changed, it clears the previous step's scores and checkpoint."""
        if step != self.step:
            self.step, self.has_checked_due = step, False
            self.scores, self.checkpoint = {}, None
        return self
