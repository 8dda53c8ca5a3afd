"""Which checkpoints each tier should take, and why."""

from tierctl.errors import NewerFormat
from tierctl.policies.keep import rules_of, thin
from tierctl.policies.schema import TierPolicy
from tierctl.policies.situation import Situation
from tierctl.tiers.marks import Finish

Wants = dict[str, dict[str, str]]
"""For each tier, the checkpoints that it lacks and wants, each with the reason."""


def wants(situation: Situation) -> Wants:
    wanted: Wants = {tier.name: {} for tier in situation.policy.tiers}
    for tier in situation.policy.tiers:
        if tier.promote == "manual":
            continue
        above = situation.above(tier)
        relay = _relay(situation, tier)
        in_sight = situation.ids_on(above[above.index(relay) :] if relay else above)
        wanted[tier.name] = _wanted_by(situation, tier, in_sight)
        if relay:
            for id in wanted[tier.name].keys() - in_sight:
                wanted[relay.name].setdefault(id, f'on its way to "{tier.name}"')
    return wanted


def _relay(situation: Situation, tier: TierPolicy) -> TierPolicy | None:
    """The tier from which the nightly job reads.

    That job may run where it sees no node's tiers. So a nightly tier chooses its dailies from what
    has come this far, and what it must have from higher up, such as a pin, is sent this far first.
    """
    if tier.promote != "nightly":
        return None
    filled = [t for t in situation.above(tier) if t.promote == "auto" and not t.is_memory]
    working = [t for t in filled if not situation.inventory[t.name].error]
    shared = [t for t in working if not t.per_node]
    return next(iter(shared or working), None)


def _wanted_by(situation: Situation, tier: TierPolicy, in_sight: set[str]) -> dict[str, str]:
    available = situation.ids_on(situation.above(tier)) - situation.request.damaged
    pinned = {id: labels for id, labels in situation.inventory.marks.labels.items() if id in available}
    everything = situation.pool(tier, available)
    offered = situation.pool(tier, thin(situation.pool(tier, in_sight), tier.every) | pinned.keys())

    reasons: dict[str, str] = {}
    if all(lower.promote == "manual" for lower in situation.below(tier)):
        reasons.update({id: f"pinned as {', '.join(labels)}" for id, labels in pinned.items()})
    for rule in rules_of(tier.rules):
        for checkpoint, reason in rule.pick(everything if rule.passes_every else offered):
            reasons.setdefault(checkpoint.id, reason)
    if (final := _final(situation, tier)) in available:
        reasons.setdefault(str(final), "the job's last checkpoint")

    unreadable = situation.inventory[tier.name].unreadable
    return {
        id: reason
        for id, reason in reasons.items()
        if id not in everything.own and not isinstance(unreadable.get(id), NewerFormat)
    }


def _final(situation: Situation, tier: TierPolicy) -> str | None:
    latest = situation.lineage.latest
    ended = {finish.checkpoint for finish in situation.inventory.marks.of(Finish)}
    if tier.promote == "auto":
        ended.add(situation.request.final)
    return latest.id if latest and latest.id in ended else None
