"""Why each copy on a tier stays. One without a reason goes."""

from collections import defaultdict
from collections.abc import Iterator

from tierctl.policies.keep import rules_of
from tierctl.policies.schema import TierPolicy
from tierctl.policies.situation import Situation
from tierctl.policies.wants import Wants

Reasons = Iterator[tuple[str, str]]


def reasons_to_keep(situation: Situation, tier: TierPolicy) -> dict[str, list[str]]:
    """What the policy itself keeps, as against what is only held for a later tier."""
    reasons = defaultdict(list)
    for source in (_rules, _order, _pins):
        for id, reason in source(situation, tier):
            reasons[id].append(reason)
    return dict(reasons)


def held_for_later(situation: Situation, tier: TierPolicy, wanted: Wants) -> dict[str, str]:
    """The copies that a later tier wants, and that no tier between could give it."""
    held = {}
    remaining = set(situation.inventory[tier.name].copies)
    for later in situation.below(tier):
        held.update(dict.fromkeys(remaining & wanted[later.name].keys(), f'held for "{later.name}"'))
        remaining -= held.keys() | situation.inventory[later.name].copies.keys()
    return held


def in_use(situation: Situation, tier: TierPolicy, *, forced: bool = False) -> dict[str, str]:
    reasons = {"read": "being read", "write": "being written", "delete": "being deleted"}
    if not forced:
        reasons |= {"move": "being copied", "hold": "promoted by hand"}
    leases = situation.inventory[tier.name].leases
    now = situation.now.timestamp()
    return {s.checkpoint: reasons[s.purpose] for s in leases if s.purpose in reasons and s.expires > now}


def why_nothing_goes(situation: Situation, tier: TierPolicy) -> str | None:
    """A pin could hide in what cannot be read."""
    if situation.inventory.unreadable_marks and not tier.is_memory:
        return "a mark of the run cannot be read"
    home = situation.policy.home
    if situation.inventory[home.name].error and not tier.per_node:
        return f'the home tier "{home.name}" is unreachable'
    return None


def _rules(situation: Situation, tier: TierPolicy) -> Reasons:
    pool = situation.pool(tier)
    for rule in rules_of(tier.rules):
        yield from ((checkpoint.id, reason) for checkpoint, reason in rule.pick(pool))


def _order(situation: Situation, tier: TierPolicy) -> Reasons:
    lineage = situation.lineage
    copies = situation.pool(tier).checkpoints
    newest_live = next((copy for copy in reversed(copies) if copy.id in lineage.live), None)
    if newest_live and not (tier.rules is None or tier.rules.last):
        yield newest_live.id, "newest on the tier"
    for copy in copies:
        if copy.id in lineage.live:
            continue
        overtaken = copies[-1].position.generation > copy.position.generation
        if lineage.is_unrelated(copy) and not tier.is_memory:
            yield copy.id, "from an unrelated start of the run"
        elif not (overtaken or (newest_live and newest_live.position > copy.position)):
            yield copy.id, "abandoned, but the tier has nothing later"
    if not tier.is_memory:
        yield from ((id, "damaged") for id in situation.request.damaged & situation.ids_on([tier]))


def _pins(situation: Situation, tier: TierPolicy) -> Reasons:
    inventory = situation.inventory
    for id, labels in inventory.marks.labels.items():
        if id in inventory[tier.name].copies and inventory.holders(id)[-1] == tier.name:
            yield id, f"pinned as {', '.join(labels)}"
