"""The nightly job, alone or as one of several tasks that divide the files of each copy.

A copy that has been begun has an "archive" lease on its tier and on its source. That tells later tasks
which checkpoint the first one chose, and keeps the files on both tiers until they come.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime, timezone
from typing import Any, NamedTuple

from tierctl._native import crc32c
from tierctl.engine.mover.gather import parts_to_send
from tierctl.engine.mover.workers import describe_failure
from tierctl.engine.operations.archive_portion import Outcome, Portion
from tierctl.engine.operations.archive_tasks import Task
from tierctl.engine.operations.context import CommandContext
from tierctl.engine.operations.health import lost_work
from tierctl.engine.operations.maintenance import prune
from tierctl.engine.storage.journal import Event
from tierctl.errors import Corrupt, Denied, Error, Frozen, Full, Missing, TierError
from tierctl.policies.planning.actions import Action, Copy, CopyMarks, applied
from tierctl.policies.planning.context import ClusterState, Request
from tierctl.policies.planning.eviction import Loss, losses
from tierctl.policies.planning.planner import plan
from tierctl.tiers import layout
from tierctl.tiers.format.leases import Lease
from tierctl.tiers.format.marks import Annotation

TIME_TO_FINISH = 36 * 3600
"""For how many seconds a begun copy is kept: until the next night's job has had its turn."""

Place = tuple[str, str]
"""A tier and a checkpoint."""


class Unfinished(NamedTuple):
    """A copy of which this task has done its portion, and that waits for the others."""

    checkpoint: str
    tier: str
    files: int
    bytes: int


class Result(NamedTuple):
    unfinished: list[Unfinished]
    losses: list[Loss]
    """As they stood before this job reported them."""


def archive(operator: CommandContext, task: Task) -> Result:
    """Fill the nightly tiers, and prune. A pin is sent on even where no job is left to do it."""
    night = _Night(operator, task)
    return Result(night.run(), night.losses)


class _Night:
    def __init__(self, operator: CommandContext, task: Task) -> None:
        self.losses: list[Loss] = []
        self._operator = operator
        self._run = operator.run
        self._task = task
        self._nightly = [tier.name for tier in operator.run.policy.tiers if tier.promote == "nightly"]
        self._pinned = operator.inventory.marks.labels
        self._done: dict[Place, Outcome] = {}
        self._failed: set[Place] = set()
        self._given_up: set[Place] = set()
        """Those of them whose source is at fault. A lone job leaves these to the planner, for a fallback."""

    def run(self) -> list[Unfinished]:
        operator, is_alone = self._operator, self._task.of == 1
        copies = self._begun() + self._wanted()
        if any(map(self._goes_by_portions, copies)):  # Marks come before a copy, and so may room for it.
            operator.follow_plan(lambda action: not isinstance(action, Copy) and self._in_scope(action))
            copies = self._begun() + self._wanted()
        whole = {_place(copy) for copy in copies if not self._goes_by_portions(copy)}
        self._write_portions([copy for copy in copies if _place(copy) not in whole])

        def is_left(action: Action) -> bool:
            place = _place(action)
            is_settled = place in self._done or place in self._failed - self._given_up
            return not isinstance(action, Copy) or (not is_settled and (is_alone or place in whole))

        # Copying comes first, since it may show that a checkpoint is too damaged to displace another.
        operator.follow_plan(lambda action: self._in_scope(action) and is_left(action))
        operator.look_again()
        unfinished = [
            Unfinished(id, tier, outcome.files, outcome.bytes)
            for (tier, id), outcome in self._done.items()
            if id not in operator.inventory[tier].copies
        ]
        for copy in unfinished if is_alone and not operator.dry_run else ():
            operator.fail(
                f'{copy.checkpoint} is not whole on tier "{copy.tier}", and this node has no more of it; '
                "run the same command on the job's other nodes"
            )
        has_sealed = any(event.action == "copy" for event in operator.events)
        if is_alone or has_sealed or (self._task.number == 0 and not (unfinished or self._failed)):
            self._finish()
        else:
            operator.require_tiers(self._run.tiers)
        return unfinished

    def _in_scope(self, action: Action) -> bool:
        policy = self._run.policy
        if action.tier in self._nightly:
            return True
        if policy.tier(action.tier).per_node and action.tier != policy.home.name:
            return False
        return isinstance(action, CopyMarks) or (isinstance(action, Copy) and action.subject in self._pinned)

    def _begun(self) -> list[Copy]:
        """Those that can still be finished."""
        inventory, found = self._operator.inventory, []
        for tier in self._run.policy.tiers:
            listing = inventory[tier.name]
            ids = {s.checkpoint for s in listing.leases if _is_claim(s, tier.name)} - listing.copies.keys()
            for id in sorted(ids - listing.unreadable.keys(), reverse=True):
                if any(id not in inventory[source].damaged for source in inventory.sources(id)):
                    found.append(Copy.to(tier, inventory, id, "begun by an earlier task"))
        return found

    def _wanted(self) -> list[Copy]:
        """As if the begun copies were sealed, so that a newer checkpoint does not take a day from one."""
        policy, inventory = self._run.policy, applied(self._operator.inventory, [*self._begun()])
        request = Request(crew=ClusterState() if inventory.shares else None)
        actions = plan(policy, inventory, datetime.now(timezone.utc), request).actions
        first_shared = next((t.name for t in policy.tiers if not t.per_node and t.promote != "manual"), None)

        def is_ours(copy: Copy) -> bool:
            """Shares go to the first shared tier through their job's movers, unless that tier is nightly."""
            is_first = copy.tier == first_shared and copy.tier in self._nightly
            return self._in_scope(copy) and (is_first or not copy.needs_all_nodes)

        return [action for action in actions if isinstance(action, Copy) and is_ours(action)]

    def _goes_by_portions(self, copy: Copy) -> bool:
        """Not a repair, which rewrites a sealed copy; nor one that the other tasks may be unable to see."""
        listing, id = self._operator.inventory[copy.tier], copy.subject
        leases = [lease for lease in listing.leases if lease.checkpoint == id]
        if copy.per_node or listing.error or id in listing.unreadable:
            return False
        if any(lease.purpose == "damage" for lease in leases):
            return False
        is_begun = any(_is_claim(lease, copy.tier) for lease in leases)
        is_resumed = is_begun or (id in listing.leftovers and self._has_notes(copy))
        return copy.needs_all_nodes or is_resumed or (self._task.of > 1 and bool(self._shared_sources(copy)))

    def _has_notes(self, copy: Copy) -> bool:
        with suppress(TierError):
            return bool(self._run.tiers[copy.tier].list_folder(f"{copy.subject}/{layout.NOTES}"))
        return False

    def _shared_sources(self, copy: Copy) -> list[str]:
        sources = self._operator.inventory.sources(copy.subject)
        return [name for name in sources if not self._run.policy.tier(name).per_node]

    def _write_portions(self, copies: list[Copy]) -> None:
        """Then those that other tasks have begun meanwhile. No new one: they may have left by now."""
        while copies:
            for step in (self._claim, self._write):
                for copy in [copy for copy in copies if _place(copy) not in self._failed]:
                    try:
                        step(copy)
                    except Error as error:
                        self._fail(copy, error)
            self._operator.look_again()
            begun = filter(self._goes_by_portions, self._begun())
            copies = [copy for copy in begun if _place(copy) not in {*self._done, *self._failed}]

    def _claim(self, copy: Copy) -> None:
        if copy.obstacle:
            raise Full(copy.obstacle)
        if self._operator.dry_run:
            return
        claim = Lease(copy.subject, "archive", int(time.time() + TIME_TO_FINISH), token=_token(copy.tier))
        for name in (copy.tier, *self._shared_sources(copy)[:1]):
            if not any(lease.is_live(time.time()) for lease in self._claims(copy, name)):
                # Reading needs no write access.
                with suppress(*() if name == copy.tier else (Denied, Full)):
                    self._run.tiers[name].add_lease(claim)

    def _write(self, copy: Copy) -> None:
        operator, to, started = self._operator, self._run.tiers[copy.tier], time.monotonic()
        sources = sorted(operator.holders(copy.checkpoint), key=lambda tier: tier.driver.in_memory)
        rates = (self._run.policy.tier(tier.name).bandwidth for tier in (sources[0], to))
        parts: Sequence[int] = range(len(copy.checkpoint.parts))
        if copy.needs_all_nodes:
            parts = parts_to_send((operator.inventory[t.name].copies[copy.subject] for t in sources), None)
        # Which tasks share a node is not known, so none can count on another for that node's files.
        task = self._task if self._shared_sources(copy) else None
        rate = min(filter(None, rates), default=None)
        portion = Portion(copy.checkpoint, to, task, operator.meter, rate)
        if operator.dry_run:
            self._done[_place(copy)] = portion.rehearse(sources, parts)
            if (task is None or task.of == 1) and not copy.needs_all_nodes:
                operator.copy(copy, sources)
            return
        self._run.store_policy(to)
        outcome = self._done[_place(copy)] = portion.write(sources, parts)
        if outcome.sealed:
            operator.record(_event(copy, bytes=copy.size, seconds=time.monotonic() - started))
        if outcome.sealed or to.has(copy.subject):
            self._release(copy)

    def _fail(self, copy: Copy, error: Error) -> None:
        self._failed.add(_place(copy))
        if self._operator.dry_run:
            self._operator.fail(describe_failure(copy, error))
            return
        if isinstance(error, Corrupt | Frozen | Missing):
            self._given_up.add(_place(copy))
            self._release(copy)
            with suppress(Error):  # Another task may have sealed it, and then pruned the source.
                if self._task.of == 1 or self._run.tiers[copy.tier].has(copy.subject):
                    return
        self._operator.fail(describe_failure(copy, error))
        self._operator.journal.record(_event(copy, error=str(error)))

    def _claims(self, copy: Copy, on: str) -> Iterator[Lease]:
        leases = self._run.tiers[on].lasting(copy.subject, "archive")
        return (lease for lease in leases if _is_claim(lease, copy.tier))

    def _release(self, copy: Copy) -> None:
        for name in {copy.tier, *self._shared_sources(copy)}:
            with suppress(TierError):  # It expires.
                for lease in self._claims(copy, name):
                    self._run.tiers[name].remove_lease(lease)

    def _finish(self) -> None:
        operator = self._operator
        if not operator.dry_run:
            self._release_the_sealed()
        prune(operator)
        try:
            operator.store_policy()
            operator.update_receipts()
        except TierError as error:
            operator.fail(error)
        self._report_losses()

    def _report_losses(self) -> None:
        """A mark says that each was reported, so that the next night does not fail for it again."""
        operator = self._operator
        self.losses = losses(self._run.policy, operator.inventory, datetime.now(timezone.utc))
        operator.fail(*lost_work(self._run, operator.inventory, self.losses))
        new = [] if operator.dry_run else [loss.checkpoint.id for loss in self.losses if not loss.reported]
        try:
            self._run.add_marks(
                Annotation(checkpoint=id, metrics={}, revision=0, loss_reported=True) for id in new
            )
        except TierError as error:
            operator.fail(error)

    def _release_the_sealed(self) -> None:
        """Another command may have made the copy, or its last task may have died just after sealing."""
        inventory = self._operator.inventory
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
            self._operator.look_again()


def _event(copy: Copy, **facts: Any) -> Event:
    return Event(action="copy", checkpoint=copy.subject, tier=copy.tier, reason=copy.reason, **facts)


def _place(action: Action) -> Place:
    return action.tier, action.subject


def _token(tier: str) -> str:
    """A source's lease so says for which tier it is held."""
    return f"{crc32c(tier.encode()):08x}"


def _is_claim(lease: Lease, tier: str) -> bool:
    return lease.purpose == "archive" and lease.token == _token(tier)
