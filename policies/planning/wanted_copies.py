"""Decides which checkpoints each tier should take, and why."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime

from tierctl.errors import NewerFormat
from tierctl.policies.config.keep_rules.rule import KeepCandidates
from tierctl.policies.config.schema import Policy, TierPolicy
from tierctl.policies.config.units import Interval
from tierctl.policies.planning.cadence import interval_of
from tierctl.policies.planning.context import PlanContext
from tierctl.tiers.inventory import Listing

WantedCopies = dict[str, dict[str, str]]
"""For each tier, the checkpoints that it lacks and wants, each with the reason."""

ON_ITS_WAY = "on its way to"
"""The start of the reason for a checkpoint that the tier takes only to pass it on."""
NEWEST_DIVERGED = "newest diverged"
UNSEEN = "not seen by the job that went on"


def wanted_copies(context: PlanContext) -> WantedCopies:
    """Finds the checkpoints that each tier lacks and should take."""
    wanted: WantedCopies = {tier.name: {} for tier in context.policy.tiers}
    shares = context.inventory.shares

    def add(tier: TierPolicy, id: str, reason: str) -> None:
        if not isinstance(context.inventory[tier.name].unreadable.get(id), NewerFormat):
            wanted[tier.name].setdefault(id, reason)

    for tier in context.policy.tiers[1:]:
        if tier.promote == "manual":
            continue
        above, relay = context.above(tier), _relay(context, tier)
        near = context.ids_on(above[above.index(relay) :] if relay else above)
        if evicted := context.evicted_for[tier.name]:
            near |= evicted & context.ids_on(context.below(tier))
        listing = context.inventory[tier.name]
        if not listing.damaged and (near | context.ids_on(above)) <= listing.copies.keys():
            continue  # The tier already has every checkpoint that it could take, so skip the rules.
        for id, reason in _picks(context, tier, relay, near):
            if id in listing.damaged:
                if any(id in context.intact[higher.name] for higher in above) and id not in shares:
                    add(tier, id, "repairs a damaged copy")
            elif id not in context.inventory.copies[tier.name]:
                add(tier, id, reason)
                if relay and id not in near:
                    add(relay, id, f'{ON_ITS_WAY} "{tier.name}"')
    return wanted


def takes_new_save(policy: Policy, tier: TierPolicy, listing: Listing, step: int, time: datetime) -> bool:
    """Predicts whether a tier will take a checkpoint that is not committed yet, as one of its newest."""
    if tier.promote != "auto" or not any(rule.keeps_recent for rule in tier.keep_rules):
        return False
    if not (every := tier.every):
        return True
    taken = {interval_of(every, copy.step, copy.time, policy.zone) for copy in listing.copies.values()}
    return interval_of(every, step, time, policy.zone) not in taken


def _relay(context: PlanContext, tier: TierPolicy) -> TierPolicy | None:
    """The tier from which the nightly job reads the checkpoints for `tier`, if that is a nightly tier.

    The nightly job may run where no per-node tier is visible. So a nightly tier prefers checkpoints that have
    reached the relay, and any that it needs from a higher tier are copied to the relay first.
    """
    if tier.promote != "nightly":
        return None
    filled = [t for t in context.above(tier) if t.promote == "auto" and not t.is_memory]
    return next(iter([t for t in filled if not t.per_node] or filled), None)


def _picks(
    context: PlanContext, tier: TierPolicy, relay: TierPolicy | None, near: set[str]
) -> Iterator[tuple[str, str]]:
    """The checkpoints that `tier` should have, with reasons. `near` are those that need no relay."""
    available = context.ids_on(context.above(tier))
    available |= near & context.evicted_for[tier.name]
    available -= context.unusable
    if tier.per_node and context.request.cluster:
        available &= context.inventory.shares.keys()
        if tier.rules is None or tier.rules.last:  # Nodes that skip different saves would complete none.
            thinned = _thin(context.candidates(tier, available), tier.every)
            if context.diverged and _takes_diverged(context, tier):
                thinned |= _thin(context.diverged_candidates(tier, available), tier.every)
            yield from ((id, f"{ON_ITS_WAY} all nodes") for id in context.unconfirmed(tier) & thinned)
    pinned = {id: labels for id, labels in context.inventory.marks.labels.items() if id in available}
    for id, labels in pinned.items():
        if _is_last_for_pin(context, tier, id) and not context.is_lower_down(id, tier):
            yield id, f"pinned as {', '.join(labels)}"
    if tier is _first_disk(context):
        unseen = (available & context.lineage.unseen.keys()) - context.ids_on(context.below(tier))
        yield from ((id, UNSEEN) for id in unseen)

    everything = replace(context.candidates(tier, available), near=near)
    relayed = everything.only(near | _thin(everything, relay.every)) if relay else everything
    offered = everything.only(_thin(relayed, tier.every) | pinned.keys())
    for rule in tier.keep_rules:
        yield from ((c.id, reason) for c, reason in rule.pick(everything if rule.ignores_every else offered))
    if not tier.takes_only_weights:
        yield from _latest_picks(context, tier, available)


def _thin(candidates: KeepCandidates, every: Interval | None) -> set[str]:
    """Applies a tier's `every`: one checkpoint of each interval, the first unless the tier has another."""
    if every is None:
        return {checkpoint.id for checkpoint in candidates.checkpoints}
    preferred_first = sorted(candidates.checkpoints, key=candidates.preference, reverse=True)
    zone = candidates.zone
    return set({interval_of(every, c.step, c.time, zone): c.id for c in reversed(preferred_first)}.values())


def _latest_picks(context: PlanContext, tier: TierPolicy, available: set[str]) -> Iterator[tuple[str, str]]:
    """What a tier takes whatever its rules are, when the job has ended or has diverged."""
    latest, healthy = context.lineage.latest, context.lineage.latest_healthy
    has_ended = latest is not None and _has_ended_with(context, tier, latest.id)
    if latest and latest.diverged:
        if healthy and healthy.id in available and (has_ended or tier.promote == "auto"):
            yield healthy.id, "the last healthy checkpoint"
        if _takes_diverged(context, tier):
            yield from _newest_diverged(context, tier, available, None if has_ended else tier.every)
    elif latest and has_ended and latest.id in available:
        yield latest.id, "the job's last checkpoint"


def _is_last_for_pin(context: PlanContext, tier: TierPolicy, id: str) -> bool:
    """Whether `tier` is the last that takes this pin. A diverged pin stops at the last `auto` tier."""
    skipped = ("manual", "nightly") if id in context.diverged and _first_disk(context) else ("manual",)
    return tier.promote not in skipped and all(lower.promote in skipped for lower in context.below(tier))


def _first_disk(context: PlanContext) -> TierPolicy | None:
    return next((t for t in context.policy.tiers if t.promote == "auto" and not t.is_memory), None)


def _takes_diverged(context: PlanContext, tier: TierPolicy) -> bool:
    """Whether the tier takes diverged checkpoints. An archive does not.

    An archive is a tier that is filled nightly, or a later tier that keeps no recent saves.
    """
    keeps_recent = any(rule.keeps_recent for rule in tier.keep_rules)
    is_needed = tier is _first_disk(context) or tier is context.policy.home
    return tier.promote == "auto" and (keeps_recent or is_needed)


def _newest_diverged(
    context: PlanContext, tier: TierPolicy, available: set[str], every: Interval | None
) -> Iterator[tuple[str, str]]:
    candidates = context.diverged_candidates(tier, available & context.lineage.live.keys())
    for newest in candidates.only(_thin(candidates, every)).checkpoints[-1:]:
        if not context.is_caught_up_with(newest):
            yield newest.id, NEWEST_DIVERGED


def _has_ended_with(context: PlanContext, tier: TierPolicy, id: str) -> bool:
    """Whether `id` is the last checkpoint of a job that has finished or is closing."""
    if tier.promote == "auto" and id == context.request.final:
        return True
    return context.inventory.marks.is_final(id)
