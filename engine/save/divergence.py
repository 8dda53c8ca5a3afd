"""Decides whether a checkpoint is diverged, from the parameters in which the ranks found NaN or infinity.

A parameter is exempt if it held such a value in the first checkpoint that has it, as a mask of -inf does.
Each manifest lists all exempt parameters, so an exemption outlives that checkpoint, and a restarted job
never mistakes a later checkpoint for the parameter's first.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tierctl.engine.save.staged_part import StagedPart
from tierctl.engine.state.flatten.parameters import Baseline
from tierctl.engine.state.flatten.wrappers import without_wrappers
from tierctl.tiers.format.document import Model
from tierctl.tiers.format.manifest import Manifest


class Finding(NamedTuple):
    """A parameter in which a rank found a NaN or an infinity."""

    order: int
    """The parameter's index among the rank's tensors."""
    path: str
    is_trainable: bool
    is_new: bool
    """Whether this is the first checkpoint that has the parameter, as far as the rank knows."""


class History(Model):
    """What rank 0 tells the other ranks about the checkpoints before this one."""

    exempt: list[str]
    is_empty: bool
    ends_diverged: bool


class DivergenceCheck:
    """Checks each checkpoint for divergence, using what this rank knows of earlier checkpoints.

    It compares parameters by their paths without wrapper prefixes.
    """

    def __init__(self) -> None:
        self.restored(None)

    def restored(self, baseline: Baseline | None) -> None:
        """Forgets all earlier checkpoints but the restored one, if there is one."""
        self._earlier = set(baseline.names) if baseline else None
        self._exempt = baseline.exempt if baseline else None
        self._infinite = baseline.infinite if baseline else frozenset()
        self._unread = baseline.unread if baseline else frozenset()
        self._last_paths: Sequence[str] = ()

    def restored_masks(self, part: StagedPart) -> list[str]:
        """The parameters that came with infinities from a checkpoint whose values were never checked."""
        if not self._infinite:
            return []
        return sorted(self._infinite.intersection(map(without_wrappers, part.parameter_paths)))

    def history(self, previous: Manifest | None, masks: Iterable[list[str]]) -> History:
        """On rank 0: builds the `History` for a commit.

        `previous` is the checkpoint that the job continues. `masks` has each rank's `restored_masks`.
        """
        inherited = self._exempt if self._exempt is not None else previous and previous.exempt
        return History(
            exempt=sorted(set(inherited or ()).union(*masks)),
            is_empty=previous is None and self._earlier is None,
            ends_diverged=bool(previous and previous.diverged),
        )

    def findings(self, part: StagedPart, history: History) -> list[Finding]:
        """Returns a written part's new parameters that are not finite, and its first diverged parameter."""
        exempt = set(history.exempt)
        new, diverged = [], []
        for index, path, is_trainable in part.nonfinite_parameters():
            if (name := without_wrappers(path)) in exempt:
                continue
            if self._earlier is not None and (name in self._earlier or name not in self._unread):
                is_new = name not in self._earlier
            else:  # The job did not restore this parameter, so it may be old. Only a mask counts as new.
                is_new = history.is_empty or not (history.ends_diverged or part.has_nan(index))
            if is_new:
                new.append(Finding(index, path, is_trainable, is_new=True))
            elif is_trainable:
                diverged.append(Finding(index, path, is_trainable, is_new=False))
        return [*new, *diverged[:1]]

    def verdict(self, findings: Iterable[Finding], history: History) -> tuple[str | None, tuple[str, ...]]:
        """On rank 0: the manifest's `diverged` and `exempt`. A parameter is new only if no rank knew it."""
        named = [(without_wrappers(finding.path), finding) for finding in sorted(findings)]
        known = {name for name, f in named if not f.is_new or name in (self._earlier or ())}
        diverged = next((f.path for name, f in named if name in known and f.is_trainable), None)
        exempt = {*history.exempt, *(name for name, _ in named if name not in known)}
        return diverged, tuple(sorted(exempt))

    def sealed(self, part: StagedPart, manifest: Manifest | None) -> None:
        """Adds a committed checkpoint to the earlier ones. Only rank 0 needs the manifest."""
        if part.tensor_paths is not self._last_paths:
            self._last_paths = part.tensor_paths
            self._earlier = (self._earlier or set()).union(map(without_wrappers, part.tensor_paths))
        if manifest:
            self._exempt = manifest.exempt
