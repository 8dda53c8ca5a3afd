"""Everything that one pass of the planner knows."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property

from tierctl.policies.config.schema import Policy, TierPolicy
from tierctl.policies.planning.keep_rules import KeepCandidates, Last, rules_of
from tierctl.policies.planning.lineage import Lineage
from tierctl.tiers.format.leases import Lease
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.format.marks import Annotation
from tierctl.tiers.inventory import Inventory
from tierctl.tiers.layout import Generation, Position


@dataclass(frozen=True)
class ClusterState:
    """What the mover of a job on many nodes knows of the other nodes."""

    generation: Generation | None = None
    whole: Mapping[str, Position] = field(default_factory=dict)
    """For each of the nodes' tiers, the newest checkpoint known to be there on all nodes."""
    broken: frozenset[str] = frozenset()
    """Checkpoints of earlier jobs of which some part is on no node."""
    partners: Sequence[Sequence[int]] = ()
    """The parts of each node for which this one keeps replicas, the nearest first."""


@dataclass(frozen=True)
class Request:
    """What the caller needs or knows beyond the policy and the tiers."""

    final: str | None = None
    """A job is closing, and this is its last checkpoint."""
    evict: str | None = None
    """A save is waiting for the memory that this checkpoint takes up."""
    incoming: tuple[str, int] | None = None
    """Saves go straight to this tier, which needs this many bytes free."""
    release: frozenset[str] = frozenset()
    """Tiers to free of whatever is sealed lower down."""
    damaged: frozenset[str] = frozenset()
    """Checkpoints of which no good copy was found."""
    failing: frozenset[str] = frozenset()
    """Tiers whose last write failed."""
    full: frozenset[str] = frozenset()
    """Tiers that refused a write for lack of room, whatever their listing says."""
    rescue: str | None = None
    """This checkpoint must reach the first working tier that outlives the nodes."""
    crew: ClusterState | None = None


@dataclass(frozen=True)
class PlanContext:
    policy: Policy
    inventory: Inventory
    now: datetime
    request: Request

    @cached_property
    def lineage(self) -> Lineage:
        return Lineage(self.inventory)

    def above(self, tier: TierPolicy) -> tuple[TierPolicy, ...]:
        return self.policy.tiers[: self._index[tier.name]]

    def below(self, tier: TierPolicy) -> tuple[TierPolicy, ...]:
        return self.policy.tiers[self._index[tier.name] + 1 :]

    def ids_on(self, tiers: Iterable[TierPolicy]) -> set[str]:
        """What can be read from any of these tiers."""
        return {id for tier in tiers for id in self.inventory[tier.name].copies}

    def is_lower_down(self, id: str, tier: TierPolicy) -> bool:
        """What lies on one node's disk stands in for no copy that all nodes see."""
        lower = (other for other in self.below(tier) if tier.per_node or not other.per_node)
        return any(id in self.counted[other.name] for other in lower)

    @cached_property
    def leases(self) -> dict[str, list[Lease]]:
        """Those in force on each tier."""
        now = self.now.timestamp()
        listings = self.inventory.listings.items()
        return {tier: [s for s in listing.leases if s.expires > now] for tier, listing in listings}

    @cached_property
    def counted(self) -> dict[str, set[str]]:
        """The copies on each tier that can stand in for another: sealed, sound, and not being deleted."""
        return {
            tier: copies.keys()
            - {s.checkpoint for s in self.leases[tier] if s.purpose in ("delete", "damage")}
            for tier, copies in self.inventory.copies.items()
        }

    @cached_property
    def unusable(self) -> frozenset[str]:
        """A tier that was out when the job judged a checkpoint broken may turn out to have all of it."""
        broken = self.request.crew.broken if self.request.crew else ()
        tiers = self.inventory.copies.values()
        return self.request.damaged | {
            id for id in broken if all(id not in copies or copies[id].is_share for copies in tiers)
        }

    def unconfirmed(self, tier: TierPolicy) -> set[str]:
        """This node's shares that come after all that is known to be complete on `tier` or below.

        Another node may lack its own share of them, so nothing is given up for their sake.
        """
        shares = self.inventory.shares
        if not (shares and tier.per_node):
            return set()
        whole, complete = self.request.crew.whole if self.request.crew else {}, list[Position]()
        for name in (other.name for other in (tier, *self.below(tier))):
            copies = self.inventory.copies[name]
            complete += [copies[id].position for id in self.counted[name] if not copies[id].is_share]
            complete += [whole[name]] if name in whole else []
        horizon = max(complete, default=None)
        return {id for id, share in shares.items() if horizon is None or share.position > horizon}

    def working(self, tiers: Iterable[TierPolicy]) -> list[TierPolicy]:
        """Those that could be listed, and whose last write did not fail."""
        return [t for t in tiers if not self.inventory[t.name].error and t.name not in self.request.failing]

    def pool(self, tier: TierPolicy, offered: Iterable[str] = ()) -> KeepCandidates:
        """What the tier's keep rules choose from: healthy checkpoints, and none that a job could not see."""
        ids = self.counted[tier.name].union(offered).difference(self.diverged, self.lineage.unseen)
        return self._pool_of(tier, ids)

    def diverged_pool(self, tier: TierPolicy, offered: Iterable[str] = ()) -> KeepCandidates:
        return self._pool_of(tier, self.counted[tier.name].union(offered) & self.diverged)

    @cached_property
    def diverged(self) -> set[str]:
        return {id for id, checkpoint in self.inventory.checkpoints.items() if checkpoint.diverged}

    def is_caught_up_with(self, diverged: Manifest) -> bool:
        """Whether the live line has a healthy checkpoint at or past its step."""
        return any(c.step >= diverged.step and not c.diverged for c in reversed(self.lineage.live.values()))

    def long_term_picks(self, tier: TierPolicy, offered: Iterable[str]) -> set[str]:
        """What the tier's rules other than `last` choose, from its own copies and those offered."""
        key = tier.name, frozenset(offered)
        if key not in self._long_term_picks:
            rules = [rule for rule in rules_of(tier.rules) if not isinstance(rule, Last)]
            pool = self.pool(tier, key[1]) if rules else None
            self._long_term_picks[key] = {c.id for rule in rules if pool for c, _ in rule.pick(pool)}
        return self._long_term_picks[key]

    @cached_property
    def evicted_for(self) -> dict[str, set[str]]:
        """For each tier, the checkpoints that a higher one gave up while this one still wanted them."""
        found: dict[str, set[str]] = {tier.name: set() for tier in self.policy.tiers}
        for note in self.inventory.marks.of(Annotation):
            for name in found.keys() & (note.eviction.wanted_by if note.eviction else ()):
                found[name].add(note.checkpoint)
        return found

    @cached_property
    def missing_metrics(self) -> dict[str, list[str]]:
        """For each tier that has any, the metrics that its rules go by and that no checkpoint has."""
        used = {
            t.name: [*t.keep.milestones, *(b.metric for b in t.keep.best)]
            for t in self.policy.tiers
            if t.keep
        }
        missing = {metric for metrics in used.values() for metric in metrics} - {"step"}
        for checkpoint in reversed(self.inventory.checkpoints.values()):
            if not missing:
                return {}
            missing.difference_update(self.inventory.marks.metrics(checkpoint))
        return {
            tier: found for tier, metrics in used.items() if (found := sorted(missing.intersection(metrics)))
        }

    def _pool_of(self, tier: TierPolicy, ids: set[str]) -> KeepCandidates:
        own, ids = self.counted[tier.name], ids - self.unusable
        checkpoints = [checkpoint for id, checkpoint in self.inventory.checkpoints.items() if id in ids]
        return KeepCandidates(
            checkpoints, own, self.lineage.live, self.inventory.marks, self.policy.zone, self.now
        )

    @cached_property
    def _long_term_picks(self) -> dict[tuple[str, frozenset[str]], set[str]]:
        return {}

    @cached_property
    def _index(self) -> dict[str, int]:
        return {tier.name: index for index, tier in enumerate(self.policy.tiers)}
