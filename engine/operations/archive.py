"""The nightly job. It runs alone, or as one of several tasks that divide the files of each copy.

A task claims a copy before it begins: it puts an "archive" lease on the target tier and on the source. The
claim tells later tasks which checkpoint the first one chose, and keeps the files on both tiers for them.
The files that one task writes are its portion of the copy.
"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timezone
from typing import Any, NamedTuple

from tierctl._native import crc32c
from tierctl.engine.mover.gather import parts_to_send
from tierctl.engine.mover.sent_bytes import bytes_to_send, reusable_components
from tierctl.engine.operations.archive_portion import Outcome, Portion
from tierctl.engine.operations.archive_tasks import Task
from tierctl.engine.operations.context import CommandContext
from tierctl.engine.operations.health import lost_work
from tierctl.engine.operations.maintenance import prune
from tierctl.engine.storage.journal import Event
from tierctl.engine.storage.log_lines import log_event
from tierctl.errors import Corrupt, Denied, Error, Frozen, Full, Missing, TierError
from tierctl.policies.planning.actions import Copy, applied
from tierctl.policies.planning.context import ClusterState, Request
from tierctl.policies.planning.eviction import Loss, losses
from tierctl.policies.planning.planner import plan
from tierctl.policies.planning.scope import Scope
from tierctl.policies.planning.tasks import Place, describe_failure
from tierctl.tiers import layout
from tierctl.tiers.format.leases import Lease
from tierctl.tiers.format.marks import Annotation
from tierctl.tiers.inventory import Inventory
from tierctl.tiers.util.log import ignoring, log

_CLAIM_SECONDS = 36 * 3600
"""How long an unfinished copy is kept: until the next night's job has run."""


class Unfinished(NamedTuple):
    """A copy of which this task has written its portion, and that waits for the other tasks."""

    checkpoint: str
    tier: str
    files: int
    bytes: int


class Result(NamedTuple):
    """The result of an archive task, apart from its events and failures."""

    unfinished: list[Unfinished]
    losses: list[Loss]
    """The run's losses as they were before this job marked them as reported."""


def archive(context: CommandContext, task: Task) -> Result:
    """Fill the nightly tiers, and prune. It also copies pinned checkpoints that no job is left to copy."""
    return _Archiver(context, task).run()


class _Archiver:
    """One task's work on one run. It writes its portions itself, and leaves other copies to the scheduler."""

    def __init__(self, context: CommandContext, task: Task) -> None:
        self._context = context
        self._run = context.run
        self._task = task
        self._scope = Scope.archive(context.run.policy, context.inventory.marks.labels)
        self._written: dict[Place, Outcome] = {}
        self._failed: set[Place] = set()
        self._bad_source: set[Place] = set()
        """The failed copies whose source is at fault. The scheduler tries them, so that it can fall back."""

    @property
    def _inventory(self) -> Inventory:
        """The inventory with the weights, which are claimed and divided like checkpoints."""
        return self._context.inventory.with_weights

    def run(self) -> Result:
        context, is_alone = self._context, self._task.of == 1
        copies = self._claimed() + self._wanted()
        if any(map(self._is_divided, copies)):  # First copy the marks, and make room if needed.
            context.follow_plan(replace(self._scope, only_copies=frozenset()))
            copies = self._claimed() + self._wanted()
        undivided = frozenset(_place(copy) for copy in copies if not self._is_divided(copy))
        self._write_portions([copy for copy in copies if _place(copy) not in undivided])

        # Copying comes before pruning, since it may show that a checkpoint is too damaged to replace another.
        handled = frozenset(self._written) | (self._failed - self._bad_source)
        context.follow_plan(
            replace(self._scope, skipped_copies=handled, only_copies=None if is_alone else undivided)
        )
        context.relist()
        unfinished = [
            Unfinished(id, tier, outcome.files, outcome.bytes)
            for (tier, id), outcome in self._written.items()
            if id not in self._inventory[tier].copies
        ]
        for copy in unfinished if is_alone and not context.dry_run else ():
            context.fail(
                f'{copy.checkpoint} is not whole on tier "{copy.tier}", and this node has no more of it; '
                "run the same command on the job's other nodes"
            )
        has_sealed = any(event.action == Copy.kind for event in context.events)
        if is_alone or has_sealed or (self._task.number == 0 and not (unfinished or self._failed)):
            return Result(unfinished, self._finish())
        context.require_tiers(self._run.tiers)
        return Result(unfinished, [])

    def _claimed(self) -> list[Copy]:
        """The copies that tasks have begun, and that still have an intact source."""
        inventory, found = self._inventory, []
        for tier in self._run.policy.tiers:
            listing = inventory[tier.name]
            ids = {lease.checkpoint for lease in listing.leases if _is_claim(lease, tier.name)}
            for id in sorted(ids.difference(listing.copies, listing.unreadable), reverse=True):
                if any(id not in inventory[source].damaged for source in inventory.sources(id)):
                    found.append(Copy.to(tier, inventory, id, "begun by an earlier task"))
        return found

    def _wanted(self) -> list[Copy]:
        """The copies to make besides the claimed ones.

        The plan counts claimed copies as sealed, so that it picks no newer checkpoint for the same day.
        """
        policy, inventory = self._run.policy, applied(self._context.inventory, [*self._claimed()])
        request = Request(cluster=ClusterState() if inventory.shares else None)
        actions = plan(policy, inventory, datetime.now(timezone.utc), request).actions
        copies = (action for action in actions if isinstance(action, Copy) and self._scope.allows(action))
        # The job's movers gather the nodes' shares on the first shared tier, unless that tier is nightly.
        shared = [tier for tier in policy.tiers if not tier.per_node and tier.promote != "manual"]
        gathers_on = [tier.name for tier in shared[:1] if tier.promote == "nightly"]
        return [copy for copy in copies if copy.tier in gathers_on or not copy.needs_all_nodes]

    def _is_divided(self, copy: Copy) -> bool:
        """Whether a copy is written in portions, by several tasks or nodes.

        A repair never is. Nor is a new copy from a per-node source, unless it needs every node's share.
        """
        listing, id = self._inventory[copy.tier], copy.subject
        leases = [lease for lease in listing.leases if lease.checkpoint == id]
        is_repair = id in listing.unreadable or any(lease.purpose == "damage" for lease in leases)
        if copy.per_node or listing.error or is_repair:
            return False
        is_claimed = any(_is_claim(lease, copy.tier) for lease in leases)
        is_resumed = is_claimed or (id in listing.leftovers and self._has_notes(copy))
        return copy.needs_all_nodes or is_resumed or (self._task.of > 1 and bool(self._shared_sources(copy)))

    def _has_notes(self, copy: Copy) -> bool:
        with ignoring(TierError, doing=f"listing the notes of {copy.subject}"):
            return bool(self._run.tiers[copy.tier].list_folder(f"{copy.subject}/{layout.NOTES}"))
        return False

    def _shared_sources(self, copy: Copy) -> list[str]:
        sources = self._inventory.sources(copy.subject)
        return [name for name in sources if not self._run.policy.tier(name).per_node]

    def _write_portions(self, copies: list[Copy]) -> None:
        """Write this task's portion of these copies, and then of those that other tasks claimed meanwhile.

        It claims no further copy then, since the other tasks may have ended.
        """
        while copies:
            for step in (self._claim, self._write):
                for copy in [copy for copy in copies if _place(copy) not in self._failed]:
                    try:
                        step(copy)
                    except Error as error:
                        self._fail(copy, error)
            self._context.relist()
            claimed = filter(self._is_divided, self._claimed())
            copies = [copy for copy in claimed if _place(copy) not in {*self._written, *self._failed}]

    def _claim(self, copy: Copy) -> None:
        if copy.obstacle:
            raise Full(copy.obstacle)
        if self._context.dry_run:
            return
        claim = Lease(copy.subject, "archive", int(time.time() + _CLAIM_SECONDS), token=_token(copy.tier))
        for name in (copy.tier, *self._shared_sources(copy)[:1]):
            if not any(lease.is_live(time.time()) for lease in self._claims(copy, name)):
                harmless = () if name == copy.tier else (Denied, Full)  # Reading needs no write access.
                with ignoring(*harmless, doing=f'claiming {copy.subject} on its source, tier "{name}"'):
                    self._run.tiers[name].add_lease(claim)

    def _write(self, copy: Copy) -> None:
        context, to = self._context, self._run.tiers[copy.tier]
        started = time.monotonic()
        sources = sorted(context.holders(copy.checkpoint), key=lambda tier: tier.driver.in_memory)
        parts: Sequence[int] = range(len(copy.checkpoint.parts))
        if copy.needs_all_nodes:
            parts = parts_to_send((self._inventory[t.name].copies[copy.subject] for t in sources), None)
        # Which tasks share a node is not known, so each task writes all of its node's files.
        task = self._task if self._shared_sources(copy) else None
        listing = context.inventory[copy.tier]
        portion = Portion(copy.checkpoint, to, task, sources, parts, reusable_components(to, listing))
        if context.dry_run:
            self._written[_place(copy)] = portion.measure()
            if (task is None or task.of == 1) and not copy.needs_all_nodes:
                context.copy(copy, sources)
            return
        self._run.store_policy(to)
        outcome = self._written[_place(copy)] = portion.write(
            context.meter, self._run.bandwidth(sources[0], to)
        )
        if outcome.sealed:
            event = _event(copy, bytes=bytes_to_send(copy, to, listing), seconds=time.monotonic() - started)
            log_event(event)
            context.record(event)
        if outcome.sealed or to.has(copy.subject):
            self._release(copy)
            if copy.outcome.components:  # The next copy may share them.
                context.inventory = context.inventory.with_listing(to.name, self._run.listing(to.name))

    def _fail(self, copy: Copy, error: Error) -> None:
        self._failed.add(_place(copy))
        if isinstance(error, Corrupt | Frozen | Missing) and not self._context.dry_run:
            log.debug("giving up the claim on %s: %s", copy.subject, error)
            self._bad_source.add(_place(copy))
            self._release(copy)
            with ignoring(Error, doing=f"checking whether another task has sealed {copy.subject}"):
                # A single task retries through the scheduler. Another task may have sealed and pruned.
                if self._task.of == 1 or self._run.tiers[copy.tier].has(copy.subject):
                    return
        self._context.fail(describe_failure(copy, error))
        if not self._context.dry_run:
            self._context.journal.record(_event(copy, error=str(error)))

    def _claims(self, copy: Copy, on: str) -> Iterator[Lease]:
        leases = self._run.tiers[on].leases_for(copy.subject, "archive")
        return (lease for lease in leases if _is_claim(lease, copy.tier))

    def _release(self, copy: Copy) -> None:
        """Remove a copy's claims. One that cannot be removed expires."""
        for name in {copy.tier, *self._shared_sources(copy)}:
            with ignoring(TierError, doing=f'removing the claim on {copy.subject} from tier "{name}"'):
                for lease in self._claims(copy, name):
                    self._run.tiers[name].remove_lease(lease)

    def _finish(self) -> list[Loss]:
        """Prune, store the policy and receipts, and report losses. Only one of the tasks needs to do this."""
        context = self._context
        if not context.dry_run:
            self._release_sealed_copies()
        prune(context)
        try:
            context.store_policy()
            context.update_receipts()
        except TierError as error:
            context.fail(error)
        return self._report_losses()

    def _report_losses(self) -> list[Loss]:
        """Fail for each new loss, and mark it as reported, so that the next night does not fail for it."""
        context = self._context
        found = losses(self._run.policy, context.inventory, datetime.now(timezone.utc))
        context.fail(*lost_work(self._run, context.inventory, found))
        new = [] if context.dry_run else [loss.checkpoint.id for loss in found if not loss.reported]
        try:
            self._run.add_marks(
                Annotation(checkpoint=id, metrics={}, revision=0, loss_reported=True) for id in new
            )
        except TierError as error:
            context.fail(error)
        return found

    def _release_sealed_copies(self) -> None:
        """Remove the claims that remain if another command made the copy, or a task died after sealing."""
        inventory = self._inventory
        leases = {lease for listing in inventory.listings.values() for lease in listing.leases}
        sealed = [
            Copy.to(tier, inventory, lease.checkpoint, "")
            for tier in self._run.policy.tiers
            for lease in leases
            if _is_claim(lease, tier.name) and lease.checkpoint in inventory[tier.name].copies
        ]
        for copy in sealed:
            self._release(copy)
        if sealed:
            self._context.relist()


def _event(copy: Copy, **fields: Any) -> Event:
    return Event(action=copy.kind, checkpoint=copy.subject, tier=copy.tier, reason=copy.reason, **fields)


def _place(copy: Copy) -> Place:
    return copy.tier, copy.subject


def _token(tier: str) -> str:
    """The token of a claim. On the source tier, it identifies the claim's target tier."""
    return f"{crc32c(tier.encode()):08x}"


def _is_claim(lease: Lease, tier: str) -> bool:
    return lease.purpose == "archive" and lease.token == _token(tier)
