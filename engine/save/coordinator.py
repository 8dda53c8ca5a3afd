"""What rank 0 decides for each checkpoint, once every rank has captured its part."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from tierctl.engine.distributed.group import RankGroup
from tierctl.engine.save.divergence import DivergenceCheck, History
from tierctl.engine.save.generation import GenerationGuard
from tierctl.engine.save.request import SaveRequest
from tierctl.engine.storage.copy_writer import CopyWriter
from tierctl.engine.storage.run import Run
from tierctl.errors import TierError
from tierctl.tiers import layout
from tierctl.tiers.format.document import Model
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.format.marks import Mark, Marks, Pin, Start
from tierctl.tiers.layout import Position
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.log import log

Shares = Mapping[str, Sequence[str]]
"""For each of a node's tiers, the checkpoints of which it has all that it should, replicas included."""


class RankReady(NamedTuple):
    """A rank's word that it has captured its part."""

    size: int
    pin: str | None
    unusable: list[str]
    stuck: list[str]
    shares: Shares | None
    masks: list[str]
    """The parameters that were restored with infinities from a checkpoint that was never checked."""


class CommitPlan(Model):
    id: str
    start: Start
    pins: list[Pin]
    tiers: list[str]
    """In the order in which to try them."""
    sizes: list[int]
    """Of each node's parts."""
    whole: dict[str, str]
    broken: list[str]
    history: History | None
    """None if the values of this checkpoint are not checked."""

    @property
    def position(self) -> Position:
        return layout.parse_id(self.id)[1]

    def size_on(self, tier: Tier, node: int) -> int:
        return self.sizes[node] if tier.driver.per_node else sum(self.sizes)


def whole_on_all(nodes: Iterable[Shares | None]) -> dict[str, str]:
    """For each of the nodes' tiers, the newest checkpoint that it has on every node."""
    first, *others = (shares for shares in nodes if shares is not None)
    common = {
        tier: {*ids}.intersection(*(shares.get(tier, ()) for shares in others)) for tier, ids in first.items()
    }
    return {tier: max(ids, key=lambda id: layout.parse_id(id)[1]) for tier, ids in common.items() if ids}


class Coordinator:
    def __init__(self, run: Run, ranks: RankGroup, job: GenerationGuard) -> None:
        self._run = run
        self._ranks = ranks
        self._job = job

    def terms(
        self, facts: SaveRequest, arrivals: Sequence[RankReady], check: DivergenceCheck | None
    ) -> CommitPlan:
        start, position = self._job.next_position(facts.step)
        id, (broken, unseen, marks) = layout.checkpoint_id(facts.step, position), self._job.take_leftovers()
        self._adopt(marks)
        for checkpoint in unseen:
            self._acquaint(checkpoint)
        unusable = {name for arrival in arrivals for name in arrival.unusable}
        stuck = {name for arrival in arrivals for name in arrival.stuck}
        labels = dict.fromkeys(arrival.pin for arrival in arrivals)
        return CommitPlan(
            id=id,
            start=start,
            pins=[self._pin(id, facts.step, label) for label in labels if label],
            tiers=sorted((name for name in self._run.tiers if name not in unusable), key=stuck.__contains__),
            sizes=[sum(arrivals[rank].size for rank in ranks) for ranks in self._ranks.nodes],
            whole=whole_on_all(arrival.shares for arrival in arrivals),
            broken=broken,
            history=check.history(self._job.previous, (each.masks for each in arrivals)) if check else None,
        )

    def _adopt(self, marks: Sequence[Mark]) -> None:
        """Store other nodes' marks on this one, whose mover alone takes marks to the shared tiers."""
        for tier in (tier for tier in self._run.tiers.values() if marks and tier.driver.per_node):
            try:
                tier.add_missing_marks(marks)
                return
            except TierError as error:
                log.debug("%s", error)

    def _acquaint(self, checkpoint: Manifest) -> None:
        """A copy without parts, so that this node's mover sends on what only the other nodes have."""
        tier = next(tier for tier in self._run.tiers.values() if tier.driver.per_node)
        with suppress(TierError), CopyWriter(tier, checkpoint.id) as writer:
            writer.seal(checkpoint.limited_to((), 0))

    def _pin(self, id: str, step: int, label: str) -> Pin:
        """A label that is in use is no reason to lose a save."""
        known = self._run.known_marks
        earlier = (pin.checkpoint for pin in Marks(list(known.values())).pins if pin.label == label)
        if steps := {layout.parse_id(other)[0] for other in earlier} - {step}:
            log.warning(
                'the label "%s" now names step %d; step %d stays pinned under it too', label, step, max(steps)
            )
        pin = Pin(checkpoint=id, label=label)
        known[pin.name] = pin
        return pin
