"""Which checkpoints each tier should take, and why."""

from collections.abc import Iterator
from dataclasses import replace

from tierctl.errors import NewerFormat
from tierctl.policies.keep import rules_of, thin
from tierctl.policies.schema import TierPolicy
from tierctl.policies.situation import Situation
from tierctl.tiers.marks import Finish

Wants = dict[str, dict[str, str]]
"""For each tier, the checkpoints that it lacks and wants, each with the reason."""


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
        for id, reason in _picks(situation, tier, relay, near):
            if id in situation.inventory[tier.name].damaged:
                if any(id in situation.counted[higher.name] for higher in above) and id not in shares:
                    add(tier, id, "repairs a damaged copy")
            elif id not in situation.inventory.copies[tier.name]:
                add(tier, id, reason)
                if relay and id not in near:
                    add(relay, id, f'on its way to "{tier.name}"')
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
    available = situation.ids_on(situation.above(tier)) - situation.unusable
    if tier.per_node and situation.request.crew:
        available &= situation.inventory.shares.keys()
        if tier.rules is None or tier.rules.last:  # If each node skipped another, none would be complete.
            thinned = thin(situation.pool(tier, available), tier.every)
            yield from ((id, "on its way to all nodes") for id in situation.unconfirmed(tier) & thinned)
    pinned = {id: labels for id, labels in situation.inventory.marks.labels.items() if id in available}
    if all(lower.promote == "manual" for lower in situation.below(tier)):
        for id, labels in pinned.items():
            if not situation.is_lower_down(id, tier):
                yield id, f"pinned as {', '.join(labels)}"

    everything = replace(situation.pool(tier, available), near=near)
    relayed = everything.only(near | thin(everything, relay.every)) if relay else everything
    offered = everything.only(thin(relayed, tier.every) | pinned.keys())
    for rule in rules_of(tier.rules):
        yield from ((c.id, reason) for c, reason in rule.pick(everything if rule.passes_every else offered))

    latest = situation.lineage.latest
    if latest and latest.id in available and _has_ended_with(situation, tier, latest.id):
        yield latest.id, "the job's last checkpoint"


def _has_ended_with(situation: Situation, tier: TierPolicy, id: str) -> bool:
    if tier.promote == "auto" and id == situation.request.final:
        return True
    return any(finish.checkpoint == id for finish in situation.inventory.marks.of(Finish))
