"""Warnings that the keep rules may not do what their user meant."""

import difflib
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import wait
from datetime import datetime, timezone
from functools import partial

from tierctl.engine.storage.run import Run
from tierctl.errors import Error
from tierctl.policies.config.schema import Keep, Policy
from tierctl.policies.config.yaml_text import YamlError, read_yaml
from tierctl.policies.planning.actions import Action, Delete, applied
from tierctl.policies.planning.context import PlanContext, Request
from tierctl.policies.planning.late_scores import backlog_warnings
from tierctl.policies.planning.planner import plan
from tierctl.policies.planning.retention import awaiting
from tierctl.policies.planning.weights import context_for_weights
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
_SECTIONS = ("keep", "keep_weights")

_Places = set[tuple[str, str]]
"""Copies, each as (tier, id)."""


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
            found = missing_metric_warnings(context) | all_backlog_warnings(context)
        if conflicts := context.lineage.conflicts():
            found[""] = "; ".join(conflicts)
        for key in found.keys() - self._logged:
            self._logged.add(key)
            log.warning("%s", found[key])


def all_backlog_warnings(context: PlanContext) -> dict[str, str]:
    """Returns the warnings about late scores, for `keep` and for `keep_weights`."""
    return {metric: text for view in _views(context) for metric, text in backlog_warnings(view).items()}


def _views(context: PlanContext) -> list[PlanContext]:
    """The contexts in which `keep_weights`, if the policy has any, and `keep` apply."""
    return [context_for_weights(context), context] if context.policy.keeps_weights else [context]


def missing_metric_warnings(context: PlanContext) -> dict[str, str]:
    """Returns a warning for each metric that a keep rule uses and that no checkpoint has.

    The metric may simply be reported later. So it gets a warning only if its name resembles that of another
    metric, or if many copies are being held for it.
    """
    views = _views(context)
    missing = {metric for view in views for metrics in view.missing_metrics.values() for metric in metrics}
    if not missing:
        return {}
    policy, inventory = context.policy, context.inventory
    checkpoints = {id: each for view in views for id, each in view.inventory.checkpoints.items()}
    present = {name for each in checkpoints.values() for name in inventory.marks.metrics(each)}
    unused = present - {
        each.name for view in views for tier in view.policy.tiers for each in tier.keep_metrics
    }
    by_lower = {name.lower(): name for name in ("step", *sorted(unused))}
    is_piling_up = False
    if len(checkpoints) >= _HELD_BEFORE_WARNING:
        kept = plan(policy, inventory, context.now).kept
        reasons = set(map(awaiting, missing))
        held = Counter(tier for (tier, _), why in kept.items() if reasons.issuperset(why))
        is_piling_up = max(held.values(), default=0) >= _HELD_BEFORE_WARNING
    found = {}
    for metric in sorted(missing - present):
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
    stores = (run.tiers[name] for name in run.listed(inventory) if inventory[name].with_weights.copies)
    if not (tier := next(filter(run.stores_policy, stores), None)):
        return
    reading = spawn(partial(_stored_rules, tier))
    if not wait([reading], _READ_TIMEOUT).done:
        return
    stored, policy = reading.result(), run.policy
    tiers = tuple(tier.model_copy(update=stored.get(tier.name)) for tier in policy.tiers)
    pairs = zip(policy.tiers, tiers, strict=True)
    changed = [new.name for new, old in pairs if (new.keep, new.keep_weights) != (old.keep, old.keep_weights)]
    if not changed:
        return
    deleted = _deletions(policy, inventory)
    extra = deleted - _deletions(policy.model_copy(update={"tiers": tiers}), inventory)
    if losses := [loss for each in tiers for loss in _losses(each.name, inventory, deleted, extra)]:
        log.warning(
            "the keep rules of %s have changed since they were stored at %s, and the change deletes %s; "
            '"tierctl pin" keeps a checkpoint whatever the rules',
            *(" and ".join(f'"{name}"' for name in changed), tier.locate(layout.POLICY), "; ".join(losses)),
        )


def _losses(tier: str, inventory: Inventory, deleted: _Places, extra: _Places) -> Iterator[str]:
    """Describes what the tier loses through the deletions in `extra`, which are among `deleted`."""
    steps: dict[str, list[int]] = {"": [], "all but the weights of ": [], "the weights of ": []}
    for id in (id for where, id in extra if where == tier):
        weights = layout.weights_id(id)
        if id != weights:
            weights_stay = weights in inventory[tier].weights and (tier, weights) not in deleted
            steps["all but the weights of " if weights_stay else ""].append(layout.parse_id(id)[0])
        elif (tier, layout.checkpoint_of(id)) not in extra:
            steps["the weights of "].append(layout.parse_id(id)[0])
    for what, numbers in steps.items():
        if numbers:
            more = f" and {len(numbers) - _STEPS_NAMED} more" if len(numbers) > _STEPS_NAMED else ""
            named = ", ".join(map(str, sorted(numbers)[:_STEPS_NAMED]))
            yield f'{what}step{"s" * (len(numbers) > 1)} {named}{more} from "{tier}"'


def _stored_rules(tier: Tier) -> dict[str, dict[str, Keep | None]]:
    """Reads only the keep rules of the stored policy, so it expands no variable and imports no driver."""
    with ignoring(Error, YamlError, ValueError, TypeError, KeyError, doing="reading the stored policy"):
        data, _ = read_yaml(tier.read(layout.POLICY).replace(b"$$", b"$"))
        return {
            t["name"]: {key: Keep.model_validate(t[key]) if key in t else None for key in _SECTIONS}
            for t in data["tiers"]
        }
    return {}


def _deletions(policy: Policy, inventory: Inventory) -> _Places:
    """The checkpoints and weights that the policy deletes. Weights go one plan after their checkpoint."""
    now = datetime.now(timezone.utc)
    done: list[Action] = [each for each in plan(policy, inventory, now).actions if isinstance(each, Delete)]
    if any(listing.weights for listing in inventory.listings.values()):
        later = plan(policy, applied(inventory, done), now).actions
        done += [each for each in later if isinstance(each, Delete) and layout.is_weights_id(each.subject)]
    return {(each.tier, each.subject) for each in done if not layout.is_base_id(each.subject)}
