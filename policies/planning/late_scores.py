"""Finds the checkpoints that a separate evaluation has yet to score for a `best` rule without `wait`."""

from bisect import bisect_left
from collections import Counter

from tierctl.policies.config.schema import TierPolicy
from tierctl.policies.planning.context import PlanContext
from tierctl.tiers import layout
from tierctl.tiers.format.marks import Annotation

_MOST_HELD = 10
"""How many copies a tier holds beyond its `last`. An evaluation that has stopped must not fill the tier."""


def unscored(context: PlanContext, tier: TierPolicy) -> dict[str, str]:
    """The tier's copies that may still win, each with the metric that it lacks.

    An evaluation on another machine reads a shared tier, so each of those has them for every tier's rules.
    """
    policy = context.policy
    if tier.rules is None:  # It keeps every copy anyway.
        return {}
    is_read = not tier.per_node or tier is policy.home
    tiers = [other for other in policy.tiers if other is tier or (is_read and other.promote != "manual")]
    metrics = {best.metric for other in tiers if other.keep for best in other.keep.best if best.wait is None}
    return {id: metric for metric in sorted(metrics - {"step"}) for id in _lacking(context, tier, metric)}


def backlog_warnings(context: PlanContext) -> dict[str, str]:
    """A warning for each metric for which a tier can hold no more copies."""
    found: dict[str, str] = {}
    for tier in context.policy.tiers:
        for metric, count in Counter(unscored(context, tier).values()).items():
            if count >= _MOST_HELD + _last(tier):
                found.setdefault(
                    metric,
                    f'tier "{tier.name}" holds {count} checkpoints that have no "{metric}" yet, and deletes '
                    'older ones unscored; check that their evaluation is running, or give the rule "best" a '
                    '"wait"',
                )
    return found


def _last(tier: TierPolicy) -> int:
    return (tier.rules and tier.rules.last) or 1


def _lacking(context: PlanContext, tier: TierPolicy, metric: str) -> list[str]:
    """The newest copies without `metric` that the evaluation has not passed over.

    There are none if the newest score came with a save, since a checkpoint that was saved without one then
    gets none. An evaluation takes the copies as they arrive, and under `last: n` a copy can arrive after
    n - 1 later ones. So it has passed over a copy only once it has scored one that is n places later.
    """
    inventory = context.inventory
    notes = (note for note in inventory.marks.of(Annotation) if metric in note.metrics)
    annotated = {layout.parse_id(note.checkpoint)[1] for note in notes}
    if not annotated:
        return []
    newest = max(annotated)
    if any(metric in c.metrics and c.position >= newest for c in inventory.checkpoints.values()):
        return []
    copies = context.candidates(tier).checkpoints
    order = sorted(annotated.union(copy.position for copy in copies))
    last = max(_last(tier), _last(context.policy.home))
    first = order[max(0, bisect_left(order, newest) - last + 1)]
    lacking = [c.id for c in copies if c.position >= first and metric not in inventory.marks.metrics(c)]
    return lacking[-(_MOST_HELD + _last(tier)) :]
