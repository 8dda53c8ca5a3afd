"""Carries a framework's evaluation scores to the policy's `best` rules, and finds the best again."""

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
from tierctl.errors import Error
from tierctl.policies.config.schema import Best, Policy, TierPolicy
from tierctl.policies.planning.lineage import Lineage, Name
from tierctl.tiers.format.manifest import Metrics
from tierctl.tiers.util.log import log
from tierctl.tiers.util.threads import spawn

_LONGEST_STALL = 5.0
"""For how many seconds training waits for a tier that does not answer."""


def numbers_of(metrics: Mapping[Any, Any]) -> Metrics:
    """Without the lists, tables and texts that an evaluation may also return."""
    return {
        name: value if isinstance(value, int) else float(value)
        for name, value in metrics.items()
        if isinstance(name, str) and name.isprintable() and isinstance(value, Real)
    }


def keeps_best(tier: TierPolicy, metric: str, mode: str, count: int = 1) -> bool:
    """Whether so many of the best are sure to stay there. A `count` of -1 stands for all."""
    if tier.keep is None:
        return tier.every is None
    return any(
        (best.metric, best.mode) == (metric, mode) and 0 < count <= best.count for best in tier.keep.best
    )


def _badness(rule: Best, scores: Metrics) -> float:
    value = scores.get(rule.metric, math.nan)
    return math.inf if not math.isfinite(value) else value if rule.mode == "min" else -value


class BestScores:
    """The leading scores under each `best` rule, which tell whether an evaluation deserves a save."""

    def __init__(self, policy: Policy) -> None:
        rules = (rule for tier in policy.tiers if tier.keep for rule in tier.keep.best)
        self._rules = {f"{r.mode} {r.metric}": r for r in sorted(rules, key=lambda rule: rule.count)}
        self.values: dict[str, list[list[float]]] = {}
        """Plain data, to be saved: for each rule, pairs of badness and step, the best first."""

    def admits(self, scores: Metrics) -> bool:
        def bar(key: str, count: int) -> float:
            places = self.values.get(key, [])
            return places[count - 1][0] if len(places) >= count else math.inf

        return any(_badness(rule, scores) < bar(key, rule.count) for key, rule in self._rules.items())

    def enter(self, step: int, scores: Metrics) -> None:
        for key, rule in self._rules.items():
            if (badness := _badness(rule, scores)) < math.inf:
                others = (place for place in self.values.get(key, []) if place[1] != step)
                self.values[key] = sorted([*others, [badness, step]])[: rule.count]


def add_scores(policy: Policy, checkpoint: Handle | Restored, scores: Metrics) -> None:
    """Adds those that the checkpoint lacks; the others stay, since the rules have gone by them.

    A failure does not end training, and a tier that is slow to answer leaves the rest to the background.
    """

    def add(id: str) -> None:
        run = Run(policy, training=True)
        needed = {policy.home.name, checkpoint.tier if isinstance(checkpoint, Restored) else None}
        needed |= {tier.name for tier in policy.tiers if tier.promote == "auto"}
        run.tiers = {name: tier for name, tier in run.tiers.items() if name in needed}
        with _warning_of_failure(checkpoint.step), CommandContext(run) as operator:
            manifest = run.resolve(operator.inventory, id)
            known = operator.inventory.marks.metrics(manifest)
            if new := {name: value for name, value in scores.items() if name not in known}:
                annotate(operator, manifest, new)

    with _warning_of_failure(checkpoint.step):
        adding = spawn(partial(add, checkpoint.id), daemon=False)
        if wait([adding], _LONGEST_STALL).done:
            adding.result()


@contextmanager
def _warning_of_failure(step: int) -> Iterator[None]:
    try:
        yield
    except Error as error:
        log.warning('step %d did not get its scores: %s; "tierctl annotate" adds them', step, error)


def find_best(policy: Policy, step: int, rule: Best) -> Name | None:
    """The name of that step's checkpoint. If a rollback or a lost node took it, that of the best one left."""
    run = Run(policy, training=True)
    inventory = run.list_tiers(nightly_timeout=LISTING_TIMEOUT)
    for checkpoint in Lineage(inventory).live.values():
        if checkpoint.step == step and not checkpoint.diverged:
            return checkpoint.id
    if run.outages(inventory):
        return step  # It may only be out of sight, which the restore says on every rank.
    healthy = (checkpoint for checkpoint in inventory.checkpoints.values() if not checkpoint.diverged)
    scored = [(_badness(rule, inventory.marks.metrics(checkpoint)), checkpoint) for checkpoint in healthy]
    badness, best = min(scored, key=lambda pair: pair[0], default=(math.inf, None))
    if best is None or badness == math.inf:
        log.warning(
            "step %d, the best, is on no tier or has diverged; the model keeps its last weights", step
        )
        return None
    log.warning(
        "step %d, the best, is on no tier or has diverged; loading %s, the best that is left", step, best.id
    )
    return best.id
