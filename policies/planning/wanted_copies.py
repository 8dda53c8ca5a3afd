"""Which checkpoints each tier should take, and why."""

from collections.abc import Iterator
from dataclasses import replace

from tierctl.errors import NewerFormat
from tierctl.policies.config.schema import TierPolicy
from tierctl.policies.config.units import Interval
from tierctl.policies.planning.context import Situation
from tierctl.policies.planning.keep_rules import NEWEST_DIVERGED, UNSEEN, rules_of, thin
from tierctl.tiers.format.marks import Finish

Wants = dict[str, dict[str, str]]
"""For each tier, the checkpoints that it lacks and wants, each with the reason."""

ON_ITS_WAY = "on its way to"
"""How the reason begins if the tier only passes the checkpoint on."""


def wants(situation: Situation) -> Wants:
    wanted: Wants = {tier.name: {} for tier in situation.policy.tiers}
    shares = situation.inventory.shares

    def add(tier: TierPolicy, id: str, reason: str) -> None:
        if not isinstance(situation.inventory[tier.name].unreadable.get(id), NewerFormat):
            wanted[tier.name].setdefault(id, reason)

    for tier in situation.policy.tiers[1:]:
        if tier.promote == "manual":
            continue
        above, relay = situation.above(tier), _relay(situation, tier)
        near = situation.ids_on(above[above.index(relay) :] if relay else above)
        if evicted := situation.evicted_for[tier.name]:
            near |= evicted & situation.ids_on(situation.below(tier))
        for id, reason in _picks(situation, tier, relay, near):
            if id in situation.inventory[tier.name].damaged:
                if any(id in situation.counted[higher.name] for higher in above) and id not in shares:
                    add(tier, id, "repairs a damaged copy")
            elif id not in situation.inventory.copies[tier.name]:
                add(tier, id, reason)
                if relay and id not in near:
                    add(relay, id, f'{ON_ITS_WAY} "{tier.name}"')
    return wanted


def _relay(situation: Situation, tier: TierPolicy) -> TierPolicy | None:
    """The tier from which the nightly job reads.

    That job may run where it sees no node's tiers. So a nightly tier prefers what has come this far,
    and what it must have from higher up is sent this far first.
    """
    if tier.promote != "nightly":
        return None
    filled = [t for t in situation.above(tier) if t.promote == "auto" and not t.is_memory]
    return next(iter([t for t in filled if not t.per_node] or filled), None)


def _picks(
    situation: Situation, tier: TierPolicy, relay: TierPolicy | None, near: set[str]
) -> Iterator[tuple[str, str]]:
    available = situation.ids_on(situation.above(tier))
    available |= near & situation.evicted_for[tier.name]
    available -= situation.unusable
    if tier.per_node and situation.request.crew:
        available &= situation.inventory.shares.keys()
        if tier.rules is None or tier.rules.last:  # If each node skipped another, none would be complete.
            thinned = thin(situation.pool(tier, available), tier.every)
            if situation.diverged and _takes_diverged(situation, tier):
                thinned |= thin(situation.diverged_pool(tier, available), tier.every)
            yield from ((id, f"{ON_ITS_WAY} all nodes") for id in situation.unconfirmed(tier) & thinned)
    pinned = {id: labels for id, labels in situation.inventory.marks.labels.items() if id in available}
    for id, labels in pinned.items():
        if _is_last_for_pin(situation, tier, id) and not situation.is_lower_down(id, tier):
            yield id, f"pinned as {', '.join(labels)}"
    if tier is _first_disk(situation):
        unseen = (available & situation.lineage.unseen.keys()) - situation.ids_on(situation.below(tier))
        yield from ((id, UNSEEN) for id in unseen)

    everything = replace(situation.pool(tier, available), near=near)
    relayed = everything.only(near | thin(everything, relay.every)) if relay else everything
    offered = everything.only(thin(relayed, tier.every) | pinned.keys())
    for rule in rules_of(tier.rules):
        yield from ((c.id, reason) for c, reason in rule.pick(everything if rule.passes_every else offered))

    latest, healthy = situation.lineage.latest, situation.lineage.latest_healthy
    has_ended = latest is not None and _has_ended_with(situation, tier, latest.id)
    if latest and latest.diverged:
        if healthy and healthy.id in available and (has_ended or tier.promote == "auto"):
            yield healthy.id, "the last healthy checkpoint"
        if _takes_diverged(situation, tier):
            yield from _newest_diverged(situation, tier, available, None if has_ended else tier.every)
    elif latest and has_ended and latest.id in available:
        yield latest.id, "the job's last checkpoint"


def _is_last_for_pin(situation: Situation, tier: TierPolicy, id: str) -> bool:
    """Whether no later tier takes that pin. A diverged one stops at the last `auto` tier."""
    skipped = ("manual", "nightly") if id in situation.diverged and _first_disk(situation) else ("manual",)
    return tier.promote not in skipped and all(lower.promote in skipped for lower in situation.below(tier))


def _first_disk(situation: Situation) -> TierPolicy | None:
    return next((t for t in situation.policy.tiers if t.promote == "auto" and not t.is_memory), None)


def _takes_diverged(situation: Situation, tier: TierPolicy) -> bool:
    """Not an archive, which is a tier that is filled nightly, or a later one that keeps no recent saves."""
    keeps_recent = tier.rules is None or bool(tier.rules.last or tier.rules.within)
    is_needed = tier is _first_disk(situation) or tier is situation.policy.home
    return tier.promote == "auto" and (keeps_recent or is_needed)


def _newest_diverged(
    situation: Situation, tier: TierPolicy, available: set[str], every: Interval | None
) -> Iterator[tuple[str, str]]:
    pool = situation.diverged_pool(tier, available & situation.lineage.live.keys())
    for newest in pool.only(thin(pool, every)).checkpoints[-1:]:
        if not situation.is_caught_up_with(newest):
            yield newest.id, NEWEST_DIVERGED


def _has_ended_with(situation: Situation, tier: TierPolicy, id: str) -> bool:
    if tier.promote == "auto" and id == situation.request.final:
        return True
    return any(finish.checkpoint == id for finish in situation.inventory.marks.of(Finish))
