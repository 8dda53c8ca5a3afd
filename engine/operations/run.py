"""`tierctl.Run`, which does from Python what the commands that manage a run do."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, SupportsFloat

from tierctl.engine.operations import marks, promote
from tierctl.engine.operations.checkpoints import (
    CheckpointInfo,
    describe,
    newest_first,
    problems,
    why_none_is_visible,
)
from tierctl.engine.operations.context import CommandContext
from tierctl.engine.operations.rollback import Rollback
from tierctl.engine.operations.watch import Watcher
from tierctl.engine.save.request import as_metrics
from tierctl.engine.storage import run as storage
from tierctl.engine.storage.journal import Event
from tierctl.engine.storage.locate import open_run
from tierctl.errors import SaveFailed, UsageError
from tierctl.policies.config.load import PolicySource
from tierctl.policies.config.schema import Policy
from tierctl.policies.planning.lineage import LATEST, Name
from tierctl.tiers.util.log import log


class Run:
    """Lists, pins, annotates, rolls back, promotes and watches a run's checkpoints.

    It imports no torch, starts no mover, and needs no `close`. Each call lists the tiers again.

    A checkpoint is named by "latest", a step, an id, a pin's label or a `CheckpointInfo`. With `dry_run`, a
    method changes nothing, and returns what it would do. The events that a method returns are the journal's.
    """

    def __init__(self, policy: PolicySource) -> None:
        """Opens a run from a policy file, a dict or a `Policy`, or from its folder or URL on one tier.

        A folder or URL acts as a policy with only that tier, which is named "here".
        """
        self._run = open_run(policy)

    def __repr__(self) -> str:
        return f"<tierctl.Run {self.policy.run!r}>"

    @property
    def policy(self) -> Policy:
        """The policy, as it was when the run was opened."""
        return self._run.policy

    def checkpoints(self) -> list[CheckpointInfo]:
        """Returns the checkpoints, newest first, like `tierctl ls`. It warns of outages and damage.

        It includes those of which only the weights are left, whose `tiers` are empty. The list is empty only
        for a new run.

        Raises:
            Unreachable, Corrupt, NewerFormat: No checkpoint is visible, but the run may have some.
        """
        run = self._current()
        inventory = run.list_tiers()
        if error := why_none_is_visible(run, inventory):
            raise error
        for problem in problems(run, inventory):
            log.warning("%s", problem)
        return newest_first(run, inventory)

    def checkpoint(self, checkpoint: Name | CheckpointInfo = LATEST) -> CheckpointInfo:
        """Returns the checkpoint with that name. "latest" is the newest healthy one.

        Raises:
            NotFound: The run has no such checkpoint, and no outage or damage could be hiding it.
        """
        run = self._current()
        inventory = run.list_tiers()
        found = run.find(inventory, _name_of(checkpoint), or_weights=True)
        for problem in problems(run, inventory):
            log.warning("%s", problem)
        return describe(run, inventory, [found])[0]

    def pin(self, checkpoint: Name | CheckpointInfo, label: str, *, dry_run: bool = False) -> list[Event]:
        """Keeps a checkpoint permanently, under a label. Returns the new events.

        Raises:
            Refused: Another checkpoint has the label.
        """
        with self._changing(dry_run) as context:
            marks.pin(context, context.find(_name_of(checkpoint), or_weights=True), label)
        return context.events

    def unpin(
        self, label: str, *, only: str | CheckpointInfo | None = None, dry_run: bool = False
    ) -> list[Event]:
        """Removes a label from all checkpoints that have it, or from the one with the id `only`.

        Returns the new events.
        """
        if not isinstance(label, str):
            raise UsageError(f"unpin takes a pin's label, not {label!r:.60}")
        with self._changing(dry_run) as context:
            marks.unpin(context, label, only.id if isinstance(only, CheckpointInfo) else only)
        return context.events

    def annotate(
        self,
        checkpoint: Name | CheckpointInfo,
        /,
        metrics: Mapping[str, Any] | None = None,
        *,
        dry_run: bool = False,
        **named: SupportsFloat,
    ) -> list[Event]:
        """Adds metrics to a checkpoint, or replaces those of the same names. Returns the new events.

        Args:
            checkpoint: The checkpoint's name.
            metrics: Metrics under any names, such as "eval/acc" or "dry_run".
            dry_run: Change nothing.
            **named: More metrics. Each value is a number, a numpy scalar or a one-element tensor.
        """
        given = [*as_metrics(metrics).items(), *as_metrics(named).items()]
        for name, count in Counter(name for name, _ in given).items():
            if count > 1 or not name.strip():
                raise UsageError(f'the metric "{name}" {"is given twice" if count > 1 else "needs a name"}')
        if not given:
            raise UsageError("annotate needs at least one metric, as in annotate(1000, val_loss=1.83)")
        with self._changing(dry_run) as context:
            marks.annotate(context, context.find(_name_of(checkpoint), or_weights=True), dict(given))
        return context.events

    def rollback(self, checkpoint: Name | CheckpointInfo, *, dry_run: bool = False) -> list[CheckpointInfo]:
        """Makes a checkpoint the latest, and returns those that this abandons, newest first.

        It deletes nothing, but a running job's next save raises `Replaced`. While a job is running and there
        are unseen checkpoints, "latest" only abandons those, and the job continues.

        Raises:
            Refused: Another job or rollback came first, or only the checkpoint's weights are left.
        """
        with self._changing(dry_run) as context:
            rollback = Rollback(context, _name_of(checkpoint))
            rollback.perform()
        return describe(context.run, context.inventory, reversed(rollback.abandoned))

    def promote(
        self,
        checkpoint: Name | CheckpointInfo | None = None,
        to: str | None = None,
        *,
        source: str | None = None,
        wait: bool = False,
        dry_run: bool = False,
    ) -> list[Event]:
        """Copies a checkpoint to another tier, where no keep rule deletes it for a day.

        With no checkpoint and no tier, it makes the copies that the `auto` tiers lack, as a mover would.
        A tier that takes only weights gets only the weights, unless the checkpoint is pinned.
        Returns the new events.

        Args:
            checkpoint: The checkpoint's name. With a tier, the default is "latest".
            to: The tier to copy to. The default is the tier below the lowest copy.
            source: Read only the copy on this tier.
            wait: Wait for a frozen copy to thaw.
            dry_run: Change nothing.

        Raises:
            Frozen: The copy is frozen, and its thaw has started.
            SaveFailed: Some of the copies that the `auto` tiers lack could not be made.
        """
        frozen = None
        with self._changing(dry_run) as context:
            if checkpoint is None and source is None and to is None:
                frozen = promote.promote_pending(context, wait=wait)
            else:
                name = None if checkpoint is None else _name_of(checkpoint)
                promote.promote_named(context, name, to, source, wait=wait)
        if context.failures:
            raise SaveFailed("; ".join(context.failures))
        if frozen:
            raise frozen
        return context.events

    def watch(
        self,
        tier: str | None = None,
        *,
        existing: bool = True,
        timeout: float | None = None,
        until_finished: bool = False,
        interval: float = 5.0,
    ) -> Iterator[CheckpointInfo]:
        """Yields each checkpoint once, when it is sealed and complete on the tier.

        Of those that are waiting, the oldest comes first. One whose copy arrives after a later one's still
        comes. So do abandoned and diverged ones; `live` and `diverged` tell them apart. It waits for a run
        that has not saved yet, and through an outage, with a warning. On a tier with `keep_weights`, a
        checkpoint also comes if only its weights are there; `weights_only` then has the tier.

        Args:
            tier: The tier to watch. The default is the home tier.
            existing: Begin with the checkpoints that the tier already has at this call.
            timeout: End after waiting this many seconds for the next checkpoint. If the tier is down then,
                its error is raised. With 0, it yields what is there and ends.
            until_finished: End once the newest job has finished, and its copies have arrived. A job that
                crashed or was preempted has not finished.
            interval: The most seconds between two polls.

        Raises:
            UsageError: The tier belongs to each node, and the job has other nodes than this one.
        """
        self._run.forget_manifests()
        watched = self._run.home if tier is None else self._run.tier(tier)
        watcher = Watcher(
            self._run, watched, timeout=timeout, until_finished=until_finished, interval=interval
        )
        if not existing:
            watcher.skip_existing()
        return watcher.checkpoints()

    def _current(self) -> storage.Run:
        """Returns the open run, in the state in which a command would find it. Its connections are reused."""
        self._run.forget_manifests()
        self._run.require_checkpoints_at_url()
        return self._run

    def _changing(self, dry_run: bool) -> CommandContext:
        if not isinstance(dry_run, bool):  # It may be meant as a metric, which must not be dropped silently.
            raise UsageError(f"dry_run is True or False, not {dry_run!r:.60}")
        return CommandContext(self._current(), dry_run=dry_run)


def _name_of(checkpoint: Name | CheckpointInfo) -> Name:
    return checkpoint.id if isinstance(checkpoint, CheckpointInfo) else checkpoint
