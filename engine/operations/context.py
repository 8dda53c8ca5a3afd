"""One command's turn at a run: it acts, or only says what it would do, and keeps account."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import datetime, timezone

from tierctl.engine.mover.executor import Executor, Meter, no_meter
from tierctl.engine.mover.keep_warnings import warn_of_changed_rules
from tierctl.engine.mover.workers import Mover
from tierctl.engine.storage.journal import Event
from tierctl.engine.storage.new_marks import new_mark_names
from tierctl.engine.storage.run import Run
from tierctl.engine.storage.thaw import warn_if_frozen
from tierctl.errors import Error, Frozen, NotFound, TierError
from tierctl.policies.planning.actions import Action, Copy, CopyMarks, Delete, Plan, applied
from tierctl.policies.planning.context import Request
from tierctl.policies.planning.lineage import Name
from tierctl.policies.planning.planner import plan
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.format.marks import Mark
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.log import log
from tierctl.tiers.util.urls import without_password


class CommandContext:
    """Use it in a `with` block. `inventory` follows what is done, and in a dry run what would be."""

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
        self.events: list[Event] = []
        self.failures: list[str] = []
        """What went wrong without ending the command."""
        self.frozen: list[tuple[Manifest, Frozen]] = []
        """The checkpoints that the last plan could not copy without a thaw, each with its failure."""
        self._executor = Executor(run, meter, read_back=True)
        self.journal = self._executor.journal
        self._on_event = on_event

    def __enter__(self) -> "CommandContext":
        return self

    def __exit__(self, *_: object) -> None:
        if self.events and not self.dry_run:
            with suppress(TierError):  # The next archive makes up for it, or fails for it.
                self.update_receipts()
        self.journal.flush()

    def find(self, name: Name) -> Manifest:
        return self.run.find(self.inventory, name)

    def holders(self, checkpoint: Manifest) -> list[Tier]:
        """Those in reach. A damaged copy comes last: its other chunks may be the only good ones."""
        names = self.inventory.sources(checkpoint.id)
        names.sort(key=lambda name: checkpoint.id in self.inventory[name].damaged)
        return [self.run.tiers[name] for name in names]

    def plan(self, request: Request | None = None) -> Plan:
        return plan(self.run.policy, self.inventory, datetime.now(timezone.utc), request)

    def follow_plan(self, in_scope: Callable[[Action], bool], request: Request | None = None) -> None:
        """Until the planner has nothing more in that scope."""
        if self.dry_run:
            self._rehearse(in_scope, request)
            return
        mover = Mover(self._executor, in_scope, retries=False)
        mover.request = request or Request()
        mover.on_done = self._tell_of
        mover.start_from(self.inventory)
        mover.settle()
        self.inventory = mover.inventory
        failed = ((copy.checkpoint, mover.failure_of(copy)) for copy in mover.todo if isinstance(copy, Copy))
        self.frozen = [(checkpoint, error) for checkpoint, error in failed if isinstance(error, Frozen)]
        self.fail(*mover.failures(), *mover.unrepaired.values(), *mover.damaged.errors.values())

    def perform(self, action: Action) -> None:
        if not self.dry_run:
            self._executor.perform(action, self.inventory)
        elif isinstance(action, Delete):
            self._executor.warn_if_early(action)
        self._done(action)

    def copy(self, action: Copy, sources: list[Tier], *, rewrite: bool = False) -> None:
        if self.dry_run:
            warn_if_frozen(action.checkpoint, sources, self.inventory)
        else:
            self._executor.copy(action, sources, rewrite=rewrite)
        self._done(action)

    def add_marks(self, marks: Sequence[Mark], event: Event) -> None:
        """On home, and wherever the run has copies, since a restore may have to do without home."""
        self.require_home()
        if not self.dry_run:
            self.run.add_marks(marks, (name for name in self.run.tiers if self.inventory[name].copies))
        self.inventory = applied(self.inventory, [CopyMarks(tuple(marks), self.run.home.name)])
        self.record(event)

    def refresh_marks(self) -> None:
        """Take in those that others have put on home since it was listed."""
        home = self.run.home
        marks = tuple(map(home.mark, new_mark_names(home, self.inventory)))
        self.inventory = applied(self.inventory, [CopyMarks(marks, home.name)])

    def record(self, event: Event) -> None:
        """For what is done past the executor, which keeps the journal of its own actions."""
        if not self.dry_run:
            self.journal.record(event)
        self._tell(event)

    def look_again(self) -> None:
        """At the tiers that could be listed before."""
        for name in [] if self.dry_run else self.run.tiers:
            if not self.inventory[name].error:
                self.inventory = self.inventory.having(name, self.run.listing(name))

    def store_policy(self) -> None:
        """Wherever the run has copies, in case it has been edited since the last was made."""
        for name, tier in self.run.tiers.items():
            if self.inventory[name].copies and not self.dry_run:
                self.run.store_policy(tier)

    def update_receipts(self) -> None:
        if not self.dry_run:
            inventory = self.inventory
            closed = (t.name for t in self.run.policy.tiers if not t.training_access)
            in_reach = [name for name in closed if not inventory[name].error]
            # Home first: a receipt that another command has just written is then seen with its copy.
            for name in (self.run.home.name, *in_reach):
                inventory = inventory.having(name, self.run.listing(name))
            self._executor.update_receipts(inventory)

    def fail(self, *causes: Error | str) -> None:
        for cause in map(str, causes):
            if not any(cause in failure for failure in self.failures):
                self.failures.append(cause)

    def require_tiers(self, names: Iterable[str]) -> None:
        """The command was not whole if one of these could not be listed."""
        for name in names:
            if error := self.inventory[name].error:
                self.fail(error)
                if not self.dry_run:
                    self.journal.record(Event(action="list", tier=name, error=str(error)))

    def require_run(self) -> None:
        """Raises NotFound if every tier could be listed, and none has anything of the run."""
        run, listings = self.run, self.inventory.listings.values()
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
        """For commands that are scheduled before a run's first save, and so must not fail without one."""
        try:
            self.require_run()
        except NotFound as absent:
            log.warning("%s", absent)

    def require_home(self) -> None:
        if error := self.inventory[self.run.home.name].error:
            raise error

    def _rehearse(self, in_scope: Callable[[Action], bool], request: Request | None) -> None:
        while True:
            self._executor.notices.check(self.inventory)
            todo = [action for action in self.plan(request).actions if in_scope(action)]
            possible = [action for action in todo if not self._obstacle(action)]
            if not possible:
                self.fail(*filter(None, map(self._obstacle, todo)))
                return
            for action in possible:
                if isinstance(action, Delete):
                    self._executor.warn_if_early(action)
                elif isinstance(action, Copy):
                    warn_if_frozen(action.checkpoint, self.holders(action.checkpoint), self.inventory)
                self._tell_of(action)
            self.inventory = applied(self.inventory, possible)

    def _obstacle(self, action: Action) -> Error | str | None:
        return self.inventory[action.tier].error or (action.obstacle if isinstance(action, Copy) else None)

    def _done(self, action: Action) -> None:
        self.inventory = applied(self.inventory, [action])
        self._tell_of(action)

    def _tell_of(self, action: Action) -> None:
        if not isinstance(action, CopyMarks):
            size = action.checkpoint.bytes if isinstance(action, Copy) else None
            verb = type(action).__name__.lower()
            self._tell(
                Event(
                    action=verb, checkpoint=action.subject, tier=action.tier, reason=action.reason, bytes=size
                )
            )

    def _tell(self, event: Event) -> None:
        self.events.append(event)
        self._on_event(event)
