"""Decides whether a checkpoint is diverged, from the parameters in which the ranks found NaN or infinity.

A parameter is exempt if it held one in the first checkpoint that has it. Each manifest lists all that are,
so the exemption outlives that checkpoint, and a restart never makes a later checkpoint the first.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tierctl.engine.save.staged_part import Finding, StagedPart
from tierctl.engine.state.flatten.parameters import Baseline
from tierctl.engine.state.flatten.wrappers import without_wrappers
from tierctl.tiers.format.document import Model
from tierctl.tiers.format.manifest import Manifest


class History(Model):
    """What rank 0 tells the others of the checkpoints before this one."""

    exempt: list[str]
    is_empty: bool
    ends_diverged: bool


class Verdict(NamedTuple):
    """The manifest's keys of these names."""

    diverged: str | None
    exempt: tuple[str, ...]


class DivergenceCheck:
    """One rank's knowledge of the earlier checkpoints. Parameters are named without their wrappers."""

    def __init__(self) -> None:
        self.restored(None)

    def restored(self, baseline: Baseline | None) -> None:
        """Starts anew from a restored checkpoint, or from knowing none."""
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
        """On rank 0. `previous` is the checkpoint that the job goes on from; `masks` come from all ranks."""
        inherited = self._exempt if self._exempt is not None else previous and previous.exempt
        return History(
            exempt=sorted(set(inherited or ()).union(*masks)),
            is_empty=previous is None and self._earlier is None,
            ends_diverged=bool(previous and previous.diverged),
        )

    def findings(self, part: StagedPart, history: History) -> list[Finding]:
        """Once the part is written: the new parameters that are not finite, and the first diverged one."""
        exempt, new, diverged = set(history.exempt), [], []
        for index, path, is_trainable in part.nonfinite_parameters():
            if (name := without_wrappers(path)) in exempt:
                continue
            if self._earlier is not None and (name in self._earlier or name not in self._unread):
                is_new = name not in self._earlier
            else:  # The job did not restore it, and so cannot tell. Only a mask is taken for new.
                is_new = history.is_empty or not (history.ends_diverged or part.has_nan(index))
            if is_new:
                new.append(Finding(index, path, is_trainable, is_new=True))
            elif is_trainable:
                diverged.append(Finding(index, path, is_trainable, is_new=False))
        return [*new, *diverged[:1]]

    def verdict(self, findings: Iterable[Finding], history: History) -> Verdict:
        """On rank 0, from the findings of all ranks. A parameter is new only if no rank knew it."""
        named = [(without_wrappers(finding.path), finding) for finding in sorted(findings)]
        known = {name for name, f in named if not f.is_new or name in (self._earlier or ())}
        diverged = next((f.path for name, f in named if name in known and f.is_trainable), None)
        exempt = {*history.exempt, *(name for name, _ in named if name not in known)}
        return Verdict(diverged, tuple(sorted(exempt)))

    def sealed(self, part: StagedPart, manifest: Manifest | None) -> None:
        """Notes a checkpoint as an earlier one. Only rank 0 needs its manifest."""
        if part.tensor_paths is not self._last_paths:
            self._last_paths = part.tensor_paths
            self._earlier = (self._earlier or set()).union(map(without_wrappers, part.tensor_paths))
        if manifest:
            self._exempt = manifest.exempt
