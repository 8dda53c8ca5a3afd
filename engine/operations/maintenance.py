"""The commands that carry out a part of the plan. Each says only which part is its own."""

from collections.abc import Iterable
from contextlib import suppress

from tierctl.engine.mover.cleanup import strays_on, tidy_node_tier
from tierctl.engine.operations.context import CommandContext
from tierctl.engine.storage.journal import Event
from tierctl.engine.storage.thaw import Thawing, start_thaw
from tierctl.errors import TierError
from tierctl.policies.planning.actions import Action, CopyMarks, Delete, Sweep
from tierctl.policies.planning.context import ClusterState, Request


def catch_up(operator: CommandContext) -> None:
    """Make the copies that a mover would. Raises Thawing last, and may be called again after the thaw."""
    auto = [tier.name for tier in operator.run.policy.tiers if tier.promote == "auto"]

    def in_scope(action: Action) -> bool:
        if isinstance(action, CopyMarks):
            return action.tier in (*auto, operator.run.home.name)
        return action.tier in auto

    operator.warn_if_new()
    if operator.frozen:
        operator.failures.clear()
        operator.look_again()
    operator.follow_plan(in_scope)
    if operator.inventory.shares and not operator.frozen:  # Each node adds its own to the shared tiers.
        operator.follow_plan(
            lambda a: in_scope(a) and not operator.run.policy.tier(a.tier).per_node,
            Request(crew=ClusterState()),
        )
    operator.require_tiers(auto)
    if thaws := _start_thaws(operator):
        raise Thawing(". ".join(dict.fromkeys(map(str, thaws))), thaws[0].under_way)


def _start_thaws(operator: CommandContext) -> list[Thawing]:
    """A copy whose thaw is under way no longer counts as a failure."""
    thaws = []
    for checkpoint, cause in operator.frozen:
        try:
            if isinstance(started := start_thaw(checkpoint, operator.holders(checkpoint), cause), Thawing):
                thaws.append(started)
                operator.failures = [failure for failure in operator.failures if str(cause) not in failure]
        except TierError as error:
            operator.fail(error)
    return thaws


def prune(operator: CommandContext) -> None:
    operator.follow_plan(_is_pruning)
    _sweep_strays(operator, operator.run.tiers)
    if not operator.events:
        operator.warn_if_new()
    operator.require_tiers(operator.run.tiers)


def clean(operator: CommandContext) -> list[str]:
    """Free this node's tiers of what is sealed lower down, and name them. Home is never one to free."""
    run = operator.run
    freed = [tier.name for tier in run.policy.tiers if tier.per_node and tier.name != run.home.name]

    def in_scope(action: Action) -> bool:
        if isinstance(action, CopyMarks):
            return action.tier == run.home.name
        return action.tier in freed and _is_pruning(action)

    # One more tier at a time, since a copy is also safe on a node's tier that has to keep it.
    for count in range(1, len(freed) + 1):
        operator.follow_plan(in_scope, Request(release=frozenset(freed[:count])))
    _sweep_strays(operator, freed)
    operator.require_tiers(freed)
    if not operator.dry_run:
        for name in freed:
            tidy_node_tier(run, name, operator.inventory[run.home.name].marks)
    return freed


def _sweep_strays(operator: CommandContext, tiers: Iterable[str]) -> None:
    for tier in (operator.run.tiers[name] for name in tiers if not operator.inventory[name].error):
        with suppress(TierError):  # They are small, and the next prune looks again.
            for name in strays_on(tier):
                if not operator.dry_run:
                    tier.delete(name)
                operator.record(Event(action="sweep", tier=tier.name, reason=f"{name} was never finished"))


def _is_pruning(action: Action) -> bool:
    """Giving up a wanted copy for room is left to whoever then makes the copy that needs it."""
    return isinstance(action, Sweep) or (isinstance(action, Delete) and not action.for_room)
