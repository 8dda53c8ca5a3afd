"""Finds the deletions before which the one copy that stays must be read back."""

from dataclasses import replace

from tierctl.policies.actions import Action, Delete
from tierctl.policies.keep import Last, rules_of
from tierctl.policies.schema import TierPolicy
from tierctl.policies.situation import Situation
from tierctl.policies.wants import Wants


def with_read_backs(situation: Situation, wanted: Wants, actions: list[Action]) -> list[Action]:
    """Sets `Delete.read_back`. A copy that the same plan deletes does not count as one that stays."""
    going = {(action.tier, action.subject) for action in actions if isinstance(action, Delete)}
    picks: dict[str, set[str]] = {}

    def is_kept_long_term(id: str, tier: TierPolicy) -> bool:
        if tier.name not in picks:
            pool = situation.pool(tier, wanted[tier.name])
            rules = (rule for rule in rules_of(tier.rules) if not isinstance(rule, Last))
            picks[tier.name] = {checkpoint.id for rule in rules for checkpoint, _ in rule.pick(pool)}
        return id in picks[tier.name]

    def checked(deletion: Delete) -> Delete:
        id, inventory, latest = deletion.subject, situation.inventory, situation.latest_healthy
        staying = [tier for tier, ids in situation.counted.items() if id in ids and (tier, id) not in going]
        if len(staying) != 1 or inventory[staying[0]].error or id in situation.unusable:
            return deletion
        keepers = (t for t in situation.policy.tiers if t.name in staying or id in wanted[t.name])
        is_named = id in inventory.marks.labels or (latest is not None and id == latest.id)
        if not (is_named or any(is_kept_long_term(id, tier) for tier in keepers)):
            return deletion
        last_copy = staying[0], id
        relies_on = tuple(dict.fromkeys((*deletion.relies_on, last_copy)))
        return replace(deletion, relies_on=relies_on, read_back=(last_copy,))

    return [checked(action) if isinstance(action, Delete) else action for action in actions]
