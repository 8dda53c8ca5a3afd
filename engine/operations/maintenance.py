"""The commands that carry out a part of the plan: `promote` without a checkpoint, `prune` and `clean`."""

from collections.abc import Iterable

from tierctl.engine.mover.cleanup import stale_temporary_files, tidy_node_tier
from tierctl.engine.mover.sent_bytes import reusable_components
from tierctl.engine.operations.context import CommandContext
from tierctl.engine.storage.journal import Event
from tierctl.engine.storage.thaw import Thawing, start_thaw
from tierctl.errors import TierError
from tierctl.policies.planning.context import ClusterState, Request
from tierctl.policies.planning.scope import Scope
from tierctl.tiers.util.log import ignoring


def catch_up(context: CommandContext) -> None:
    """Make the copies that a mover would make.

    If some need a thaw, this makes the others first and then raises Thawing. Call it again after the thaw.
    """
    policy = context.run.policy
    context.warn_if_new()
    if context.frozen:
        context.failures.clear()
        context.relist()
    context.follow_plan(Scope.promote(policy))
    if context.inventory.shares and not context.frozen:  # Each node adds its own share to the shared tiers.
        context.follow_plan(Scope.promote(policy, shared_only=True), Request(cluster=ClusterState()))
    context.require_tiers(tier.name for tier in policy.tiers if tier.promote == "auto")
    if thaws := _start_thaws(context):
        raise Thawing(". ".join(dict.fromkeys(map(str, thaws))), thaws[0].under_way, thaws[0].without)


def _start_thaws(context: CommandContext) -> list[Thawing]:
    """Start thawing the frozen checkpoints. A copy whose thaw is under way no longer counts as a failure."""
    thaws = []
    for copy, cause in context.frozen:
        present = reusable_components(context.run.tiers[copy.tier], context.inventory[copy.tier])
        try:
            started = start_thaw(copy.checkpoint, context.holders(copy.checkpoint), cause, without=present)
            if isinstance(started, Thawing):
                thaws.append(started)
                context.failures = [failure for failure in context.failures if str(cause) not in failure]
        except TierError as error:
            context.fail(error)
    return thaws


def prune(context: CommandContext) -> None:
    """Delete the copies that no rule keeps, and what crashes have left behind."""
    context.follow_plan(Scope.prune(context.run.policy))
    _sweep_temporary_files(context, context.run.tiers)
    if not context.events:
        context.warn_if_new()
    context.require_tiers(context.run.tiers)


def clean(context: CommandContext) -> list[str]:
    """Delete the copies on this node's tiers, except home, that are sealed lower down.

    Returns the names of those tiers.
    """
    run = context.run
    freed = [tier.name for tier in run.policy.tiers if tier.per_node and tier.name != run.home.name]
    # Release one more tier each time, since a lower per-node tier that keeps a copy also makes it safe.
    for count in range(1, len(freed) + 1):
        context.follow_plan(Scope.clean(run.policy, freed), Request(release=frozenset(freed[:count])))
    _sweep_temporary_files(context, freed)
    context.require_tiers(freed)
    if not context.dry_run:
        for name in freed:
            tidy_node_tier(run, name, context.inventory[run.home.name].marks)
    return freed


def _sweep_temporary_files(context: CommandContext, tiers: Iterable[str]) -> None:
    """Delete unfinished files outside any copy. They are small, so a failure is left to the next prune."""
    for tier in (context.run.tiers[name] for name in tiers if not context.inventory[name].error):
        with ignoring(TierError, doing=f'sweeping temporary files from tier "{tier.name}"'):
            for name in stale_temporary_files(tier):
                if not context.dry_run:
                    tier.delete(name)
                context.record(Event(action="sweep", tier=tier.name, reason=f"{name} was never finished"))
