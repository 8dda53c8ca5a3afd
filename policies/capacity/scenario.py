"""What sizing and simulation must know beyond the policy: the job, and how fast the tiers are."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from tierctl.policies.config.schema import Policy, TierPolicy
from tierctl.policies.config.units import Interval
from tierctl.policies.planning.cadence import auto_interval, pacing_tiers

DAY = 86_400.0
_NETWORK_RATE = 1e9
"""The bytes a second that a node is assumed to send to another node or to a shared tier."""


class ParameterSize(NamedTuple):
    """The bytes that a checkpoint has for one trained parameter."""

    weight: float
    optimizer: float = 0
    """The master weight if it is separate, and the moments."""


BYTES_PER_PARAMETER = {
    "weights-bf16": ParameterSize(2),
    "weights-fp32": ParameterSize(4),
    "adamw-bf16": ParameterSize(2, 2 + 2),
    "adamw-8bit": ParameterSize(2, 4 + 1 + 1),
    "sgd-momentum": ParameterSize(4, 4),
    "adamw-fp32": ParameterSize(4, 4 + 4),
    "adamw-mixed": ParameterSize(2, 4 + 4 + 4),
}


class SectionSizes(NamedTuple):
    """How a checkpoint's bytes divide. A section that is not stored apart counts with the next one."""

    base: int
    weights: int
    rest: int


class Speed(NamedTuple):
    """A tier's rates in bytes a second: for one node on a per-node tier, and otherwise for the whole tier."""

    write: float
    read: float
    basis: Literal["given", "measured", "bandwidth", "assumed"]


@dataclass(frozen=True)
class Scenario:
    """The job that is sized or simulated. Times other than `days` are in seconds."""

    bytes: int
    """The size of one checkpoint."""
    nodes: int = 1
    data_parallel: int = 1
    """How many replicas of the model there are."""
    broadcast: bool = True
    """Whether the replicas share one read, as in `Checkpointer.restore`. Otherwise each reads it all."""
    days: float | None = None
    mtbf: float | None = None
    stall: float | None = None
    """How long one save holds up training. The default is the time to write to the first tier."""
    step_time: float = 1.0
    per_step: Mapping[str, float] = field(default_factory=dict)
    """How much each metric of a milestone grows in a step."""
    speeds: Mapping[str, Speed] = field(default_factory=dict)
    weights: int | None = None
    """How many of `bytes` are weights, including the frozen ones. None if that is unknown."""
    frozen: int | None = None
    """How many of `bytes` never change. None if that is unknown."""

    @property
    def reads_per_restore(self) -> int:
        return 1 if self.broadcast else self.data_parallel


@dataclass(frozen=True)
class FailureModel:
    """How things fail. Only this and the MTBF determine the failures, so every policy gets the same."""

    seed: int = 0
    node_share: float = 0.3
    """The fraction of the job's failures that also lose a node's memory and disk."""
    restart: float = 300.0
    """The seconds from a failure until the restore begins."""
    tier_mtbf: float | None = None
    """The mean seconds between outages of each shared tier."""
    outage: float = 3600.0


@dataclass(frozen=True)
class Timing:
    """How long things take under one policy, in seconds."""

    policy: Policy
    scenario: Scenario

    @property
    def mtbf(self) -> float | None:
        return self.scenario.mtbf or self.policy.save.mtbf

    @cached_property
    def committing(self) -> TierPolicy:
        """The tier that saves go to. They skip a memory tier that is too small for one checkpoint."""
        first, *lower = self.policy.training_tiers
        is_too_small = first.is_memory and self.capacity(first) < self.footprint(first)
        return lower[0] if lower and is_too_small else first

    @property
    def stall(self) -> float:
        return self.scenario.stall or self.save(self.committing)

    def save(self, tier: TierPolicy) -> float:
        """The time to save straight to a tier.

        A save goes through all its bytes, also those of a base that the tier has. The movers make the
        replicas afterwards, which takes `replication`.
        """
        return self.footprint(tier) / self.replicas(tier) / self.speed(tier).write

    @property
    def drain(self) -> float:
        """The time from a save until all tiers that take every checkpoint have it."""
        return max(map(self.arrival, pacing_tiers(self.policy)), default=0.0)

    @property
    def interval(self) -> float:
        save = self.policy.save
        if save.every == "auto":
            return auto_interval(save, self.stall, self.drain)
        return self.seconds(save.every)

    def seconds(self, interval: Interval) -> float:
        return max(interval.seconds or 0, (interval.steps or 1) * self.scenario.step_time)

    @cached_property
    def sections(self) -> SectionSizes:
        """How the policy splits a checkpoint."""
        scenario, policy = self.scenario, self.policy
        base = (scenario.frozen or 0) if policy.save.incremental else 0
        weights = (scenario.weights or scenario.bytes) - base if policy.keeps_weights else 0
        return SectionSizes(base, weights, scenario.bytes - base - weights)

    def sections_on(self, tier: TierPolicy) -> SectionSizes:
        """The sections of the tier's largest copies, on all nodes together and with their replicas."""
        if tier.is_memory:  # It has each snapshot in one piece, and holds all of it for its weights.
            return SectionSizes(0, self.scenario.bytes * self.replicas(tier), 0)
        base, weights, rest = (size * self.replicas(tier) for size in self.sections)
        return SectionSizes(base, weights, rest if self.gets_whole(tier) else 0)

    def gets_whole(self, tier: TierPolicy) -> bool:
        """Whether whole checkpoints are written to the tier, if only to be passed on."""
        keepers = (tier, *self.relayed_by(tier))
        return tier is self.committing or not all(each.takes_only_weights for each in keepers)

    def relayed_by(self, tier: TierPolicy) -> list[TierPolicy]:
        """The nightly tiers that copy from this one."""
        return [t for t in self.policy.tiers if t.promote == "nightly" and self.source(t) is tier]

    def replicas(self, tier: TierPolicy) -> int:
        return min(tier.replicas, self.scenario.nodes)

    def fetch(self, tier: TierPolicy) -> float:
        """The time for a node to get another node's share of a checkpoint on this tier."""
        return self.copy_size(tier) / self.scenario.nodes / _NETWORK_RATE

    def replication(self, tier: TierPolicy) -> float:
        """The time from a copy's sealing until it has all its replicas."""
        throttled = max(1, _NETWORK_RATE / (tier.bandwidth or math.inf))
        return (self.replicas(tier) - 1) * self.fetch(tier) * throttled

    def footprint(self, tier: TierPolicy) -> int:
        """The bytes of one copy with its components, on all nodes together and with its replicas."""
        return sum(self.sections_on(tier))

    def copy_size(self, tier: TierPolicy) -> int:
        """The bytes that a restore reads from it: a checkpoint, or its weights if it keeps only those."""
        return self.scenario.bytes - tier.takes_only_weights * self.sections.rest

    def units(self, tier: TierPolicy) -> int:
        """How many instances the tier has: one on each node, or one in all."""
        return self.scenario.nodes if tier.per_node else 1

    def capacity(self, tier: TierPolicy) -> float:
        return (tier.capacity or math.inf) * self.units(tier)

    def as_one_node(self) -> Policy:
        """The policy for a single node with whole checkpoints, and room for as many as all nodes have."""

        def pooled(tier: TierPolicy) -> TierPolicy:
            if not tier.capacity:
                return tier
            capacity = max(1, round(self.capacity(tier) / self.replicas(tier)))
            return tier.model_copy(update={"capacity": capacity})

        return self.policy.model_copy(update={"tiers": tuple(map(pooled, self.policy.tiers))})

    def source(self, tier: TierPolicy) -> TierPolicy | None:
        """The tier that this one copies from: the first disk, or for a command the first shared one."""
        tiers, committing = self.policy.tiers, self.committing
        higher = tiers[tiers.index(committing) : tiers.index(tier)]
        above = [
            t for t in higher if t is committing or tier.promote == "nightly" or not t.takes_only_weights
        ]
        disks = [t for t in above if not t.is_memory and (t is committing or t.promote == "auto")]
        shared = [t for t in disks if not t.per_node and tier.promote != "auto"]
        return next(iter(shared or disks or above), None)

    def speed(self, tier: TierPolicy) -> Speed:
        """The rates of all nodes together. The policy's `bandwidth` limits each mover, but no restore."""
        write, read, basis = self.scenario.speeds.get(tier.name) or _assumed_speed(tier, self.scenario.nodes)
        speed = Speed(write * self.units(tier), read * self.units(tier), basis)
        source = self.source(tier)
        movers = self.scenario.nodes if tier.promote == "auto" else 1
        own = None if tier.is_memory else tier.bandwidth
        cap = min(own or math.inf, (source and source.bandwidth) or math.inf) * movers
        if cap < speed.write or (own and basis == "assumed"):
            return speed._replace(write=cap, basis="bandwidth")
        return speed

    def write(self, tier: TierPolicy) -> float:
        """The time for one copy, once the tier has the base."""
        return (self.footprint(tier) - self.sections_on(tier).base) / self.speed(tier).write

    def arrival(self, tier: TierPolicy) -> float:
        """The time from a save until its copy is sealed on the tier, if nothing has to wait."""
        source = self.source(tier)
        return self.arrival(source) + self.write(tier) if source else self.stall

    def restore(self, tier: TierPolicy, *, after_loss: bool = False) -> float:
        """The time to read a checkpoint. `after_loss` of a node, its replacement first fetches a replica."""
        fetch = self.fetch(tier) if after_loss and tier.per_node else 0
        return fetch + self.copy_size(tier) * self.scenario.reads_per_restore / self.speed(tier).read


def _assumed_speed(tier: TierPolicy, nodes: int) -> Speed:
    if tier.per_node:
        rate = 10e9 if tier.is_memory else 2e9
    else:
        rate = min(nodes * _NETWORK_RATE, 2e9 if "://" in tier.path else 50e9)
    return Speed(rate, rate, "assumed")
