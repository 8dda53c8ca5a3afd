"""The inputs of one pass of the planner, and the values that its stages derive from them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property

from tierctl.policies.config.keep_rules.last import Last
from tierctl.policies.config.keep_rules.rule import KeepCandidates
from tierctl.policies.config.schema import Policy, TierPolicy
from tierctl.policies.planning.actions import Rebuild
from tierctl.policies.planning.lineage import Lineage
from tierctl.tiers.format.leases import Lease
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.format.marks import Annotation
from tierctl.tiers.inventory import Inventory
from tierctl.tiers.layout import Generation, Position


@dataclass(frozen=True)
class ClusterState:
    """What the mover of a multi-node job knows about the other nodes."""

    generation: Generation | None = None
    whole: Mapping[str, Position] = field(default_factory=dict)
    """For each per-node tier, the newest checkpoint that all nodes are known to have on it."""
    broken: frozenset[str] = frozenset()
    """Checkpoints of earlier jobs that have a part which is on no node."""
    peer_parts: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """For each tier with replicas, the parts of other nodes that this node stores there."""
    rebuilds: Sequence[Rebuild] = ()
    """What this node has been asked to add to earlier jobs' checkpoints, and has not added yet."""


@dataclass(frozen=True)
class Request:
    """What the caller needs or knows beyond the policy and the tiers."""

    final: str | None = None
    """The last checkpoint of a job that is closing."""
    evict: str | None = None
    """A checkpoint whose memory a save is waiting for."""
    incoming: tuple[str, int] | None = None
    """A tier to which saves go directly, and the bytes that must be free on it."""
    release: frozenset[str] = frozenset()
    """Tiers to clear of every checkpoint that is sealed on a lower tier."""
    damaged: frozenset[str] = frozenset()
    """Checkpoints of which no intact copy was found."""
    failing: frozenset[str] = frozenset()
    """Tiers whose last write failed."""
    full: frozenset[str] = frozenset()
    """Tiers that refused a write for lack of room, whatever their listing says."""
    flush: str | None = None
    """A checkpoint to flush to the first working shared tier, so that it outlives the nodes."""
    cluster: ClusterState | None = None


@dataclass(frozen=True)
class PlanContext:
    """The inputs of one pass of the planner, with cached queries on them."""

    policy: Policy
    inventory: Inventory
    now: datetime
    request: Request
    is_of_weights: bool = False
    """Whether the inventory shows the run's weights as if they were its checkpoints."""
    _long_term_picks: dict[tuple[str, frozenset[str]], set[str]] = field(default_factory=dict, init=False)

    @cached_property
    def lineage(self) -> Lineage:
        return Lineage(self.inventory)

    def above(self, tier: TierPolicy) -> tuple[TierPolicy, ...]:
        return self.policy.tiers[: self._index[tier.name]]

    def below(self, tier: TierPolicy) -> tuple[TierPolicy, ...]:
        return self.policy.tiers[self._index[tier.name] + 1 :]

    def ids_on(self, tiers: Iterable[TierPolicy]) -> set[str]:
        """The checkpoints that can be read from any of these tiers."""
        return {id for tier in tiers for id in self.inventory[tier.name].copies}

    def is_lower_down(self, id: str, tier: TierPolicy) -> bool:
        """Whether a lower tier has a copy that can replace the one on `tier`.

        A copy on one node's disk does not replace a copy on a shared tier.
        """
        lower = (other for other in self.below(tier) if tier.per_node or not other.per_node)
        return any(id in self.intact[other.name] for other in lower)

    @cached_property
    def leases(self) -> dict[str, list[Lease]]:
        """The unexpired leases on each tier."""
        now = self.now.timestamp()
        listings = self.inventory.listings.items()
        return {tier: [s for s in listing.leases if s.expires > now] for tier, listing in listings}

    @cached_property
    def intact(self) -> dict[str, set[str]]:
        """For each tier, the ids of its sealed copies that are neither known to be damaged nor being deleted.

        For a tier that could not be listed, the ids come from its receipts.
        """
        return {
            tier: copies.keys()
            - {s.checkpoint for s in self.leases[tier] if s.purpose in ("delete", "damage")}
            - self.inventory[tier].damaged
            for tier, copies in self.inventory.copies.items()
        }

    @cached_property
    def unusable(self) -> frozenset[str]:
        """The checkpoints that are damaged, or that lost a part with a node.

        A checkpoint in `ClusterState.broken` is still usable if a tier has a whole copy of it. That tier may
        have been unreachable when the job looked for the parts.
        """
        broken = self.request.cluster.broken if self.request.cluster else ()
        tiers = self.inventory.copies.values()
        return self.request.damaged | {
            id for id in broken if all(id not in copies or copies[id].is_share for copies in tiers)
        }

    def unconfirmed(self, tier: TierPolicy) -> set[str]:
        """This node's shares that are newer than everything known to be complete on `tier` or below.

        Another node may lack its own share of them, so they do not yet replace any older copy.
        """
        shares = self.inventory.shares
        if not (shares and tier.per_node):
            return set()
        whole = self.request.cluster.whole if self.request.cluster else {}
        complete: list[Position] = []
        for name in (other.name for other in (tier, *self.below(tier))):
            copies = self.inventory.copies[name]
            complete += [copies[id].position for id in self.intact[name] if not copies[id].is_share]
            complete += [whole[name]] if name in whole else []
        newest_complete = max(complete, default=None)
        return {
            id for id, share in shares.items() if newest_complete is None or share.position > newest_complete
        }

    def working(self, tiers: Iterable[TierPolicy]) -> list[TierPolicy]:
        """The tiers that could be listed, and whose last write did not fail."""
        return [t for t in tiers if not self.inventory[t.name].error and t.name not in self.request.failing]

    def candidates(self, tier: TierPolicy, offered: Iterable[str] = ()) -> KeepCandidates:
        """The tier's own and `offered` checkpoints, without the diverged and the unseen ones."""
        ids = self.intact[tier.name].union(offered).difference(self.diverged, self.lineage.unseen)
        return self._candidates_of(tier, ids)

    def diverged_candidates(self, tier: TierPolicy, offered: Iterable[str] = ()) -> KeepCandidates:
        """The diverged ones among the tier's own and `offered` checkpoints."""
        return self._candidates_of(tier, self.intact[tier.name].union(offered) & self.diverged)

    @cached_property
    def diverged(self) -> set[str]:
        return {id for id, checkpoint in self.inventory.checkpoints.items() if checkpoint.diverged}

    def is_caught_up_with(self, diverged: Manifest) -> bool:
        """Whether the live line has a healthy checkpoint at or past the step of `diverged`."""
        return any(c.step >= diverged.step and not c.diverged for c in reversed(self.lineage.live.values()))

    def long_term_picks(self, tier: TierPolicy, offered: Iterable[str]) -> set[str]:
        """The checkpoints that the tier's rules other than `last` pick from its own and those `offered`."""
        key = tier.name, frozenset(offered)
        if key not in self._long_term_picks:
            rules = [rule for rule in tier.keep_rules if not isinstance(rule, Last)]
            found = self.candidates(tier, key[1]) if rules else None
            self._long_term_picks[key] = {c.id for rule in rules if found for c, _ in rule.pick(found)}
        return self._long_term_picks[key]

    @cached_property
    def evicted_for(self) -> dict[str, set[str]]:
        """For each tier, the checkpoints that a higher tier evicted while this one still wanted them."""
        found: dict[str, set[str]] = {tier.name: set() for tier in self.policy.tiers}
        for note in self.inventory.marks.of(Annotation):
            if note.eviction and (self.is_of_weights or not note.eviction.weights_only):
                for name in found.keys() & note.eviction.wanted_by:
                    found[name].add(note.checkpoint)
        return found

    @cached_property
    def missing_metrics(self) -> dict[str, list[str]]:
        """The metrics that a tier's rules read and no checkpoint has, for each tier with such metrics."""
        used = {tier.name: [metric.name for metric in tier.keep_metrics] for tier in self.policy.tiers}
        missing = {metric for metrics in used.values() for metric in metrics} - {"step"}
        for checkpoint in reversed(self.inventory.checkpoints.values()):
            if not missing:
                return {}
            missing.difference_update(self.inventory.marks.metrics(checkpoint))
        return {
            tier: found for tier, metrics in used.items() if (found := sorted(missing.intersection(metrics)))
        }

    def _candidates_of(self, tier: TierPolicy, ids: set[str]) -> KeepCandidates:
        own = self.intact[tier.name]
        ids = ids - self.unusable
        checkpoints = [checkpoint for id, checkpoint in self.inventory.checkpoints.items() if id in ids]
        return KeepCandidates(
            checkpoints, own, self.lineage.live, self.inventory.marks, self.policy.zone, self.now
        )

    @cached_property
    def _index(self) -> dict[str, int]:
        return {tier.name: index for index, tier in enumerate(self.policy.tiers)}
