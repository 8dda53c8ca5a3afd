"""Warnings that the keep rules may not do what their user meant."""

import difflib
from collections import Counter
from concurrent.futures import wait
from datetime import datetime, timezone
from functools import partial

from tierctl.engine.storage.run import Run
from tierctl.errors import Error
from tierctl.policies.config.schema import Keep, Policy
from tierctl.policies.config.yaml_text import YamlError, read_yaml
from tierctl.policies.planning.actions import Delete
from tierctl.policies.planning.context import PlanContext, Request
from tierctl.policies.planning.late_scores import backlog_warnings
from tierctl.policies.planning.planner import plan
from tierctl.policies.planning.retention import awaiting
from tierctl.tiers import layout
from tierctl.tiers.inventory import Inventory
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.log import ignoring, log
from tierctl.tiers.util.threads import spawn

_SIMILARITY = 0.8
"""High enough that "loss" and "train_loss" are not suggested for a "val_loss" that is reported later."""
_HELD_BEFORE_WARNING = 10
_READ_TIMEOUT = 2.0
_STEPS_NAMED = 12


class KeepWarnings:
    """Warns of missing metrics, of late scores and of conflicting histories, once each."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._logged: set[str] = set()

    def check(self, inventory: Inventory) -> None:
        """Logs the warnings for this inventory that are new. It reads no tier."""
        context = PlanContext(self._run.policy, inventory, datetime.now(timezone.utc), Request())
        found: dict[str, str] = {}
        if not self._run.outages(inventory):
            found = missing_metric_warnings(context) | backlog_warnings(context)
        if conflicts := context.lineage.conflicts():
            found[""] = "; ".join(conflicts)
        for key in found.keys() - self._logged:
            self._logged.add(key)
            log.warning("%s", found[key])


def missing_metric_warnings(context: PlanContext) -> dict[str, str]:
    """Returns a warning for each metric that a keep rule uses and that no checkpoint has.

    The metric may simply be reported later. So it gets a warning only if its name resembles that of another
    metric, or if many copies are being held for it.
    """
    missing = {metric for metrics in context.missing_metrics.values() for metric in metrics}
    if not missing:
        return {}
    policy, inventory = context.policy, context.inventory
    present = {name for c in inventory.checkpoints.values() for name in inventory.marks.metrics(c)}
    unused = present - {metric.name for tier in policy.tiers for metric in tier.keep_metrics}
    by_lower = {name.lower(): name for name in ("step", *sorted(unused))}
    is_piling_up = False
    if len(inventory.checkpoints) >= _HELD_BEFORE_WARNING:
        kept = plan(policy, inventory, context.now).kept
        reasons = set(map(awaiting, missing))
        held = Counter(tier for (tier, _), why in kept.items() if reasons.issuperset(why))
        is_piling_up = max(held.values(), default=0) >= _HELD_BEFORE_WARNING
    found = {}
    for metric in sorted(missing):
        similar = difflib.get_close_matches(metric.lower(), by_lower, 1, _SIMILARITY)
        if similar or is_piling_up:
            guess = f'did you mean "{by_lower[similar[0]]}"?' if similar else "is it misspelt?"
            found[metric] = (
                f'a keep rule uses "{metric}", but no checkpoint has that metric; {guess} '
                "Until one has it, copies are held for as long as their tier has room"
            )
    return found


def warn_of_changed_rules(run: Run, inventory: Inventory) -> None:
    """Warns if the policy deletes copies that the stored policy kept. Call this before storing the policy."""
    stores = (run.tiers[name] for name in run.listed(inventory) if inventory[name].copies)
    if not (tier := next(filter(run.stores_policy, stores), None)):
        return
    reading = spawn(partial(_stored_rules, tier))
    if not wait([reading], _READ_TIMEOUT).done:
        return
    stored, policy = reading.result(), run.policy
    changed = [t.name for t in policy.tiers if stored.get(t.name, t.keep) != t.keep]
    if not changed:
        return
    tiers = tuple(t.model_copy(update={"keep": stored.get(t.name, t.keep)}) for t in policy.tiers)
    extra = _deletions(policy, inventory) - _deletions(policy.model_copy(update={"tiers": tiers}), inventory)
    losses = []
    for name in (t.name for t in policy.tiers):
        if steps := sorted(layout.parse_id(id)[0] for where, id in extra if where == name):
            more = f" and {len(steps) - _STEPS_NAMED} more" if len(steps) > _STEPS_NAMED else ""
            named = ", ".join(map(str, steps[:_STEPS_NAMED]))
            losses.append(f'step{"s" * (len(steps) > 1)} {named}{more} from "{name}"')
    if losses:
        log.warning(
            "the keep rules of %s have changed since they were stored at %s, and the change deletes %s; "
            '"tierctl pin" keeps a checkpoint whatever the rules',
            *(" and ".join(f'"{name}"' for name in changed), tier.locate(layout.POLICY), "; ".join(losses)),
        )


def _stored_rules(tier: Tier) -> dict[str, Keep | None]:
    """Reads only the keep rules of the stored policy, so it expands no variable and imports no driver."""
    with ignoring(Error, YamlError, ValueError, TypeError, KeyError, doing="reading the stored policy"):
        data, _ = read_yaml(tier.read(layout.POLICY).replace(b"$$", b"$"))
        return {t["name"]: Keep.model_validate(t["keep"]) if "keep" in t else None for t in data["tiers"]}
    return {}


def _deletions(policy: Policy, inventory: Inventory) -> set[tuple[str, str]]:
    actions = plan(policy, inventory, datetime.now(timezone.utc)).actions
    return {(action.tier, action.subject) for action in actions if isinstance(action, Delete)}
