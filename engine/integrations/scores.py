"""Passes a framework's evaluation scores to the policy's `best` rules, and finds the best checkpoint."""

import math
from collections.abc import Iterator, Mapping
from concurrent.futures import wait
from contextlib import contextmanager
from functools import partial
from numbers import Real
from typing import Any

from tierctl.engine.api.handle import Handle
from tierctl.engine.load.loader import Restored
from tierctl.engine.operations.context import CommandContext
from tierctl.engine.operations.marks import annotate
from tierctl.engine.storage.run import LISTING_TIMEOUT, Run
from tierctl.engine.storage.weights_only import weights_left
from tierctl.errors import Error
from tierctl.policies.config.keep_rules.best import Best
from tierctl.policies.config.schema import Keep, Policy, TierPolicy
from tierctl.policies.planning.lineage import Lineage, Name
from tierctl.tiers.format.manifest import Metrics
from tierctl.tiers.util.log import log
from tierctl.tiers.util.threads import spawn

_MAX_STALL = 5.0
"""How many seconds training waits for a tier that does not answer."""


def numbers_of(metrics: Mapping[Any, Any]) -> Metrics:
    """The numbers among `metrics`. An evaluation may also return lists, tables and text."""
    return {
        name: value if isinstance(value, int) else float(value)
        for name, value in metrics.items()
        if isinstance(name, str) and name.isprintable() and isinstance(value, Real)
    }


def keeps_best(tier: TierPolicy, metric: str, mode: str, count: int = 1, *, or_weights: bool = False) -> bool:
    """Whether the tier is sure to keep the `count` best checkpoints. A `count` of -1 means all."""
    if tier.keep is None and tier.keep_weights is None:
        return tier.every is None
    rules = _best_rules(tier.keep, tier.keep_weights if or_weights else None)
    return any((best.metric, best.mode) == (metric, mode) and 0 < count <= best.count for best in rules)


def _best_rules(*sections: Keep | None) -> list[Best]:
    return [rule for section in sections if section for rule in section.best]


def _badness(rule: Best, scores: Metrics) -> float:
    """The score under `rule` as a number to minimise. A missing or non-finite score gives infinity."""
    value = scores.get(rule.metric, math.nan)
    return math.inf if not math.isfinite(value) else value if rule.mode == "min" else -value


class BestScores:
    """The best scores so far under each `best` rule, which decide whether an evaluation causes a save."""

    def __init__(self, policy: Policy) -> None:
        rules = (rule for tier in policy.tiers for rule in _best_rules(tier.keep, tier.keep_weights))
        self._rules = {f"{r.mode} {r.metric}": r for r in sorted(rules, key=lambda rule: rule.count)}
        self.values: dict[str, list[list[float]]] = {}
        """For each rule, pairs of `_badness` and step, with the best first. Checkpoints store this."""

    def would_be_kept(self, scores: Metrics) -> bool:
        """Whether a rule would keep a checkpoint with these scores."""

        def to_beat(key: str, count: int) -> float:
            ranking = self.values.get(key, [])
            return ranking[count - 1][0] if len(ranking) >= count else math.inf

        return any(_badness(rule, scores) < to_beat(key, rule.count) for key, rule in self._rules.items())

    def record(self, step: int, scores: Metrics) -> None:
        """Records the scores of a step that was saved."""
        for key, rule in self._rules.items():
            if (badness := _badness(rule, scores)) < math.inf:
                others = (entry for entry in self.values.get(key, []) if entry[1] != step)
                self.values[key] = sorted([*others, [badness, step]])[: rule.count]


def add_scores(policy: Policy, checkpoint: Handle | Restored, scores: Metrics) -> None:
    """Adds the scores that the checkpoint lacks. Existing scores stay, since keep rules have used them.

    A failure only logs a warning. If a tier is slow to answer, the work continues in the background.
    """

    def add(id: str) -> None:
        run = Run(policy, training=True)
        needed = {policy.home.name, checkpoint.tier if isinstance(checkpoint, Restored) else None}
        needed |= {tier.name for tier in policy.tiers if tier.promote == "auto"}
        run.tiers = {name: tier for name, tier in run.tiers.items() if name in needed}
        with _warn_on_failure(checkpoint.step), CommandContext(run) as context:
            manifest = run.resolve(context.inventory, id)
            known = context.inventory.marks.metrics(manifest)
            if new := {name: value for name, value in scores.items() if name not in known}:
                annotate(context, manifest, new)

    with _warn_on_failure(checkpoint.step):
        adding = spawn(partial(add, checkpoint.id), daemon=False)
        if wait([adding], _MAX_STALL).done:
            adding.result()


@contextmanager
def _warn_on_failure(step: int) -> Iterator[None]:
    try:
        yield
    except Error as error:
        log.warning('cannot add scores to step %d: %s; add them with "tierctl annotate"', step, error)


def find_best(policy: Policy, step: int, rule: Best) -> Name | None:
    """Names the checkpoint of `step`, or the best one left if a rollback or a lost node removed it.

    If only its weights are left, it returns their id.
    """
    run = Run(policy, training=True)
    inventory = run.list_tiers(nightly_timeout=LISTING_TIMEOUT)
    lineage, weights = Lineage(inventory), weights_left(inventory).values()
    for checkpoint in [*lineage.live.values(), *(each for each in weights if lineage.on_line(each.position))]:
        if checkpoint.step == step and not checkpoint.diverged:
            return checkpoint.id
    if run.outages(inventory):
        return step  # It may be on an unreachable tier, which the restore then reports on every rank.
    healthy = (each for each in [*inventory.checkpoints.values(), *weights] if not each.diverged)
    scored = [(_badness(rule, inventory.marks.metrics(checkpoint)), checkpoint) for checkpoint in healthy]
    badness, best = min(scored, key=lambda pair: pair[0], default=(math.inf, None))
    problem = f"step {step}, the best, is on no tier or has diverged"
    if best is None or badness == math.inf:
        log.warning("%s; the model keeps its last weights", problem)
        return None
    log.warning("%s; loading %s, the best that is left", problem, best.id)
    return best.id
