"""The state of one command on one run. It takes the command's actions, or in a dry run only reports them."""

import time
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime, timezone

from tierctl.engine.mover.executor import Executor, Meter, no_meter
from tierctl.engine.mover.keep_warnings import warn_of_changed_rules
from tierctl.engine.mover.sent_bytes import bytes_to_send
from tierctl.engine.mover.workers import Workers
from tierctl.engine.storage.journal import Event
from tierctl.engine.storage.new_marks import new_mark_names
from tierctl.engine.storage.run import Run
from tierctl.engine.storage.thaw import warn_if_frozen
from tierctl.errors import Error, Frozen, Full, NotFound, TierError
from tierctl.policies.planning.actions import Action, Copy, CopyMarks, Delete, Plan, applied
from tierctl.policies.planning.context import Request
from tierctl.policies.planning.lineage import Name
from tierctl.policies.planning.planner import plan
from tierctl.policies.planning.scheduler import Scheduler
from tierctl.policies.planning.scope import Scope
from tierctl.policies.planning.tasks import Batch, ListTier, Result, Task
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.format.marks import Mark
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.log import ignoring, log
from tierctl.tiers.util.urls import without_password


class CommandContext:
    """Acts on a run for one command, and collects its events and failures. Use it in a `with` block.

    `inventory` is updated after each action, in a dry run as if the action had been taken.
    """

    def __init__(
        self,
        run: Run,
        *,
        dry_run: bool = False,
        meter: Meter = no_meter,
        on_event: Callable[[Event], None] = lambda event: None,
    ) -> None:
        self.run = run
        self.dry_run = dry_run
        self.meter = meter
        self.inventory = run.list_tiers()
        warn_of_changed_rules(run, self.inventory)
        self._folder_sizes = {
            (tier, id): size
            for tier, listing in self.inventory.listings.items()
            for id, size in listing.folder_sizes.items()
        }
        """From the first listing, since the size of a base is unknown once no manifest names it."""
        self.events: list[Event] = []
        self.failures: list[str] = []
        """What went wrong without ending the command."""
        self.frozen: list[tuple[Copy, Frozen]] = []
        """The copies that the last plan could not make without a thaw, each with its failure."""
        self._executor = Executor(run, meter, read_back=True)
        self.journal = self._executor.journal
        self._on_event = on_event

    def __enter__(self) -> "CommandContext":
        return self

    def __exit__(self, *_: object) -> None:
        if self.events:
            # After a failure, the next archive updates the receipts or reports why it cannot.
            with ignoring(TierError, doing="updating receipts"):
                self.update_receipts()
        self.journal.flush()

    def find(self, name: Name, *, or_weights: bool = False) -> Manifest:
        return self.run.find(self.inventory, name, or_weights=or_weights)

    def holders(self, checkpoint: Manifest) -> list[Tier]:
        """The reachable tiers with a copy. A damaged copy comes last, but may have the only good chunk."""
        inventory = self.inventory.with_weights
        names = inventory.sources(checkpoint.id)
        names.sort(key=lambda name: checkpoint.id in inventory[name].damaged)
        return [self.run.tiers[name] for name in names]

    def plan(self, request: Request | None = None) -> Plan:
        return plan(self.run.policy, self.inventory, datetime.now(timezone.utc), request)

    def follow_plan(self, scope: Scope, request: Request | None = None) -> None:
        """Take the planner's actions in `scope`, until only those that failed are left."""
        workers = Workers(self._executor, retries=False, on_done=self._report_planned)
        dry = Scheduler(self.run.policy, self.inventory, self.run.tiers, retries=False)  # Reads nothing back.
        scheduler = dry if self.dry_run else workers.scheduler
        scheduler.start_from(self.inventory, time.monotonic())
        scheduler.update(scope, request or Request())
        if self.dry_run:
            self._drain_dry(scheduler)
        else:
            workers.drain()
            self.fail(*scheduler.failures(), *scheduler.unrepaired.values(), *scheduler.damaged.values())
        self.inventory = scheduler.inventory
        errors = ((c, scheduler.failure_of(c)) for c in scheduler.todo if isinstance(c, Copy))
        self.frozen = [(copy, error) for copy, error in errors if isinstance(error, Frozen)]

    def perform(self, action: Action) -> None:
        """Take one action that the planner did not ask for."""
        if not self.dry_run:
            self._executor.perform(action, self.inventory)
        elif isinstance(action, Delete):
            self._executor.warn_if_early(action)
        self._done(action)

    def copy(self, action: Copy, sources: list[Tier], *, rewrite: bool = False) -> None:
        if self.dry_run:
            warn_if_frozen(action.checkpoint, sources, self.inventory)
        else:
            self._executor.copy(action, sources, self.inventory[action.tier], rewrite=rewrite)
        self._done(action)

    def add_marks(self, marks: Sequence[Mark], event: Event) -> None:
        """Write marks to home, and to every tier with copies, since a restore may have to do without home."""
        self.require_home()
        if not self.dry_run:
            inventory = self.inventory.with_weights
            self.run.add_marks(marks, (name for name in self.run.tiers if inventory[name].copies))
        self.inventory = applied(self.inventory, [CopyMarks(tuple(marks), self.run.home.name)])
        self.record(event)

    def refresh_marks(self) -> None:
        """Read the marks that other processes have written to home since it was listed."""
        home = self.run.home
        marks = tuple(map(home.mark, new_mark_names(home, self.inventory)))
        self.inventory = applied(self.inventory, [CopyMarks(marks, home.name)])

    def record(self, event: Event) -> None:
        """Journal and report something that was done without the executor, which journals its own actions."""
        if not self.dry_run:
            self.journal.record(event)
        self._report(event)

    def relist(self) -> None:
        """List the tiers again, except those that could not be listed before."""
        for name in self.run.tiers:
            if not (self.dry_run or self.inventory[name].error):
                self.inventory = self.inventory.with_listing(name, self.run.listing(name))

    def store_policy(self) -> None:
        """Store the policy on every tier with copies, in case it was edited after the last copy."""
        for name, tier in self.run.tiers.items():
            if self.inventory[name].with_weights.copies and not self.dry_run:
                self.run.store_policy(tier)

    def update_receipts(self) -> None:
        """Record on home what is stored on the tiers that training cannot reach."""
        if not self.dry_run:
            inventory = self.inventory
            closed = (tier.name for tier in self.run.policy.tiers if not tier.training_access)
            reachable = [name for name in closed if not inventory[name].error]
            # List home first, so that the copy of a receipt that was just written is listed too.
            for name in (self.run.home.name, *reachable):
                inventory = inventory.with_listing(name, self.run.listing(name))
            self._executor.update_receipts(inventory)

    def fail(self, *causes: Error | str) -> None:
        """Record failures without raising. A cause that an earlier failure already quotes is left out."""
        for cause in map(str, causes):
            if not any(cause in failure for failure in self.failures):
                self.failures.append(cause)

    def require_tiers(self, names: Iterable[str]) -> None:
        """Record a failure for each of these tiers that could not be listed."""
        for name in names:
            if error := self.inventory[name].error:
                self.fail(error)
                if not self.dry_run:
                    self.journal.record(Event(action="list", tier=name, error=str(error)))

    def require_run(self) -> None:
        """Raises NotFound if every tier could be listed, and none has anything of the run."""
        run, listings = self.run, self.inventory.with_weights.listings.values()
        if not any(
            s.error or s.copies or s.unreadable or s.marks or s.leftovers or s.unclaimed or s.leases
            for s in listings
        ):
            places = ", ".join(without_password(tier.locate()) for tier in run.tiers.values())
            raise NotFound(
                f'nothing of the run "{run.policy.run}" is stored in {places}; check its name and the paths, '
                "unless it has not saved yet"
            )

    def warn_if_new(self) -> None:
        """Like `require_run`, but only warns: a scheduled command may come before the run's first save."""
        try:
            self.require_run()
        except NotFound as absent:
            log.warning("%s", absent)

    def require_home(self) -> None:
        if error := self.inventory[self.run.home.name].error:
            raise error

    def _drain_dry(self, scheduler: Scheduler) -> None:
        self._executor.keep_warnings.check(self.inventory)
        while tasks := scheduler.next(0, datetime.now(timezone.utc)):
            for task in tasks:
                scheduler.finished(task, self._execute_dry(task), 0)
        self._executor.keep_warnings.check(self.inventory)
        self.fail(*filter(None, map(scheduler.failure_of, scheduler.todo)))

    def _execute_dry(self, task: Task) -> Result:
        """Report what a task would do. Only a copy without room fails, and a copy is alone in its batch."""
        if isinstance(task, ListTier):
            return Result(listing=self.inventory[task.tier])
        assert isinstance(task, Batch)
        for action in task.actions:
            if isinstance(action, Copy) and action.obstacle:
                return Result(Full(action.obstacle))
            if isinstance(action, Copy):
                warn_if_frozen(action.checkpoint, self.holders(action.checkpoint), self.inventory)
            elif isinstance(action, Delete):
                self._executor.warn_if_early(action)
            self._report_action(action)
        self.inventory = applied(self.inventory, list(task.actions))
        return Result(done=task.actions)

    def _done(self, action: Action) -> None:
        self._report_action(action)
        self.inventory = applied(self.inventory, [action])

    def _report_planned(self, action: Action) -> None:
        """Report an action of the workers. A copy is noted at once, since the next may share its base."""
        (self._done if isinstance(action, Copy) else self._report_action)(action)

    def _report_action(self, action: Action) -> None:
        if not isinstance(action, CopyMarks):
            size = None
            if isinstance(action, Copy):
                size = bytes_to_send(action, self.run.tiers[action.tier], self.inventory[action.tier])
            elif isinstance(action, Delete) and self.inventory[action.tier].components:
                size = self._folder_sizes.get((action.tier, action.subject))
            self._report(
                Event(
                    action=action.kind,
                    checkpoint=action.subject,
                    tier=action.tier,
                    reason=action.reason,
                    bytes=size,
                )
            )

    def _report(self, event: Event) -> None:
        self.events.append(event)
        self._on_event(event)
