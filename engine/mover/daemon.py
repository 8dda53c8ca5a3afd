"""The mover as a job's background process: orders come on stdin, and reports leave on stdout.

It outlives a trainer that dies, finishes the plan, and exits.
"""

import json
import logging
import os
import signal
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import BinaryIO

from tierctl.engine.memory.slots import remove_orphans
from tierctl.engine.mover.crewman import Crewman
from tierctl.engine.mover.executor import Executor, Postponed
from tierctl.engine.mover.protocol import MoverRequest, MoverStatus, encode
from tierctl.engine.mover.retries import Key, describe_failure, key_of, listing_key
from tierctl.engine.mover.workers import Mover
from tierctl.engine.storage.journal import Event
from tierctl.engine.storage.run import LISTING_TIMEOUT, Run
from tierctl.engine.storage.transfer import Progress
from tierctl.errors import Error
from tierctl.policies.config.schema import Policy
from tierctl.policies.planning.actions import Action, Copy, CopyMarks, Delete, Replicate
from tierctl.policies.planning.context import Request
from tierctl.policies.planning.lineage import Lineage
from tierctl.policies.planning.planner import room_on
from tierctl.tiers import layout
from tierctl.tiers.format.leases import LASTING
from tierctl.tiers.util.log import log
from tierctl.tiers.util.threads import spawn

# How old a listing may get, in seconds: at all, when a save has come, and while it shows a lease.
_IDLE_AGE, _SAVE_AGE, _LEASE_AGE = 120.0, 5.0, 2.0


class MoverDaemon(logging.Handler):
    def __init__(self, policy: Policy, reports: BinaryIO) -> None:
        super().__init__(logging.WARNING)
        self.run = Run(policy, training=True)
        self.executor = Executor(self.run, self._meter)
        self.executor.purpose = "move"
        self.mover = Mover(self.executor, self._in_scope, retries=True)
        self.mover.on_done = self._count
        self.mover.on_failure = self._warn_of
        self.auto = {tier.name for tier in policy.tiers if tier.promote == "auto"}
        self.orders = MoverRequest()
        self.crew = Crewman(self.run, self.mover, self.executor, self._advance)
        self.executor.may_go_on = lambda copy: copy.urgent or not self._is_hurried()
        self.orphaned = False
        self._reports = reports
        self._unheard: deque[tuple[MoverRequest, float]] = deque()
        self._heard = -1
        self._warnings: deque[str] = deque()
        self._reported: set[tuple[str, str]] = set()
        self._last_report = MoverStatus()
        self._progress = 0
        self._furthest: dict[str, int] = {}
        self._is_memory_tight = False
        """Whether a save was waiting for the last checkpoint that left memory."""
        self._prepared_for: str | None = None
        self._replaced = (self.mover.inventory, self.orders, False)

    def serve(self, trainer: int) -> None:
        while not (self.orphaned and not self._working() and not self.crew.is_needed):
            self.mover.turn(0.5)
            if not self.orphaned and os.getppid() != trainer:
                self.orphan()
            self._refresh_old_listings()
            self._read_back_ahead()
            self.crew.look_ahead()
            self._report()
        self.executor.journal.flush()
        for tier in self.run.tiers.values():
            if tier.driver.in_memory:
                with suppress(Error):
                    remove_orphans(tier)

    def obey(self, orders: MoverRequest) -> None:
        if orders.event:
            self.executor.journal.record(Event.model_validate(orders.event))
        if orders.attempt != self.orders.attempt:
            self.mover.try_again(self.auto | ({orders.committed} if orders.committed else set()))
            self.mover.stale |= {name for name in self.run.tiers if not self.mover.inventory[name].error}
            self.mover.damaged.ask_again(time.monotonic(), is_last_chance=orders.final != self.orders.final)
        self.orders = orders
        self._unheard.append((orders, time.monotonic()))
        self.mover.stale |= {self._committing(orders), *self._older_than(_SAVE_AGE)}
        memory = [tier.name for tier in self.run.policy.tiers if tier.is_memory]
        request = Request(
            final=orders.final,
            evict=orders.evict,
            incoming=(orders.committed, orders.incoming) if orders.committed and orders.incoming else None,
            release=frozenset(memory if orders.release else ()),
            rescue=orders.rescue,
            crew=self.crew.obey(orders),
        )
        self.mover.ask(request)

    def orphan(self) -> None:
        """The trainer may have sealed one more checkpoint than it could tell of."""
        if not self.orphaned:
            self.orphaned = True
            self.mover.try_again(self.auto)
            self.mover.damaged.ask_again(time.monotonic(), is_last_chance=not self.orders.final)
            self.mover.stop_retrying()
            self.crew.orphan()
            while self._warnings:
                log.warning("%s", self._warnings.popleft())

    def emit(self, record: logging.LogRecord) -> None:
        if self.orphaned:
            with suppress(OSError):  # Whoever read the trainer's stderr may have gone with it.
                print(f"tierctl mover: {record.getMessage()}", file=sys.stderr, flush=True)
        else:
            self._warnings.append(record.getMessage())

    def _in_scope(self, action: Action) -> bool:
        if not self.crew.may_act_on(action.tier):
            return False
        if isinstance(action, Copy):
            return action.urgent or (action.tier in self.auto and not self._is_hurried())
        if isinstance(action, Replicate):
            return not self._is_hurried()
        if isinstance(action, CopyMarks):
            is_urgent = action.urgent or bool(self.orders.evict or self.orders.rescue)
            return is_urgent or action.tier in (*self.auto, self.run.home.name)
        if isinstance(action, Delete):
            # Until it has a generation, a job deletes only to get the memory for its first save.
            needed = self.orders.evict and self.run.tiers[action.tier].driver.in_memory
            if self._is_replaced() or not (self.orders.generation or needed):
                return False
        return action.tier in self.auto

    def _is_hurried(self) -> bool:
        """Until the rescue is over; which, for a mover that is left alone, it also is once it has failed."""
        sources = self.mover.inventory.sources(self.orders.rescue or "")
        is_safe = any(not self.run.policy.tier(name).per_node for name in sources)
        return self.orders.hurry and not is_safe and not (self.orphaned and self.mover.setbacks)

    def _is_replaced(self) -> bool:
        inventory, orders, replaced = self._replaced
        if inventory is not self.mover.inventory or orders is not self.orders:
            highest = Lineage(self.mover.inventory).highest
            replaced = bool(
                highest and self.orders.generation and tuple(highest) > tuple(self.orders.generation)
            )
            self._replaced = self.mover.inventory, self.orders, replaced
        return replaced

    def _working(self) -> set[str]:
        """A tier that only commands fill is not waited for once it is down, or slow to answer while idle."""
        mover, now = self.mover, time.monotonic()
        down = {tier for tier in self.run.tiers if listing_key(tier) in mover.setbacks}
        slow = {tier for tier, since in mover.listing_since.items() if now - since > LISTING_TIMEOUT}
        slow -= {self.run.home.name, *(action.tier for action in mover.todo)}
        return mover.working() - ((down | slow) - self.auto)

    def _committing(self, orders: MoverRequest) -> str:
        return orders.committed or next(iter(self.run.tiers))

    def _older_than(self, age: float) -> set[str]:
        mover = self.mover
        idle = (t for t in mover.listed_at if t not in mover.busy and not mover.inventory[t].error)
        return {tier for tier in idle if time.monotonic() - mover.listed_at[tier] > age}

    def _refresh_old_listings(self) -> None:
        if not self.orphaned:
            in_use = {
                t
                for t in self.run.tiers
                if self.crew.may_act_on(t)
                and any(s.purpose not in LASTING for s in self.mover.inventory[t].leases)
            }
            self.mover.stale |= self._older_than(_IDLE_AGE) | (self._older_than(_LEASE_AGE) & in_use)

    @contextmanager
    def _meter(self, description: str, total: int) -> Iterator[Progress]:
        """Bytes that are sent again after a failure are no progress."""
        sent = 0

        def advance(size: int) -> None:
            nonlocal sent
            sent += size
            if sent > self._furthest.get(description, 0):
                self._furthest[description] = sent
                self._progress += size

        yield advance
        self._furthest.pop(description, None)

    def _advance(self, size: int) -> None:
        self._progress += size

    def _count(self, action: Action) -> None:
        self._progress += 1
        if isinstance(action, Delete) and self.run.tiers[action.tier].driver.in_memory:
            self._is_memory_tight = action.forced

    def _read_back_ahead(self) -> None:
        """Where each save needs an earlier one's memory, have the read-back done before it comes."""
        memory, inventory = self.run.policy.tiers[0], self.mover.inventory
        copies = inventory[memory.name].copies.values()
        if not (memory.is_memory and copies) or self.orphaned or self.orders.final or self._working():
            return
        oldest = min(copies, key=lambda copy: copy.position)
        is_tight = self._is_memory_tight or room_on(memory, inventory) < oldest.footprint
        if is_tight and oldest.id != self._prepared_for and len(inventory.sources(oldest.id)) > 1:
            self._prepared_for = oldest.id
            for action in self.mover.preview(evict=oldest.id):
                if isinstance(action, Delete) and action.forced:
                    self.mover.read_back(action, is_work=False)

    def _losses(self) -> list[str]:
        """For a job that closes: its own and the pinned checkpoints that damage has kept from their tiers."""
        mover, final = self.mover, self.orders.final
        if not (final and (mover.damaged.errors or mover.unrepaired)):
            return []
        errors, pinned = mover.damaged.errors, mover.inventory.marks.labels
        generation = layout.parse_id(final)[1].generation
        unmade = (a for a in mover.preview(damaged=frozenset()) if isinstance(a, Copy) and self._in_scope(a))
        losses = [
            f'{describe_failure(copy, errors[copy.subject])}; run "tierctl verify --repair {copy.subject}"'
            for copy in unmade
            if copy.subject in errors.keys() - {final}
            and (copy.subject in pinned or copy.checkpoint.position.generation == generation)
        ]
        gone = (id for id in errors if id in pinned and not mover.inventory.holders(id))
        losses += [f"{id} is pinned, and its only copy was damaged: {errors[id]}" for id in gone]
        return losses + [
            str(e) for (_, id), e in mover.unrepaired.items() if id == final and id not in errors
        ]

    def _warn_of(self, key: Key, error: Error) -> None:
        action = next((action for action in self.mover.todo if key_of(action) == key), None)
        log.warning("%s", describe_failure(action, error) if action else error)
        tier, kind, _ = key
        if kind == "list" or isinstance(error, Postponed):  # The executor records the other failures.
            subject = action.subject if action else None
            self.executor.journal.record(
                Event(action=kind.lower(), checkpoint=subject, tier=tier, error=str(error))
            )

    def _report(self) -> None:
        mover = self.mover
        while self._unheard and mover.is_planned:
            orders, since = self._unheard[0]
            if mover.listed_at.get(self._committing(orders), 0) < since:
                break
            self._heard = self._unheard.popleft()[0].serial
        running = [action for batch in mover.busy.values() for action in batch]
        copies = {key_of(a): a for a in [*running, *mover.todo] if isinstance(a, Copy | Replicate)}.values()
        failed = ((copy, mover.failure_of(copy)) for copy in copies)
        blind = mover.setbacks.get(listing_key(self._committing(self.orders)))
        present = {(id, tier) for tier, listing in mover.inventory.listings.items() for id in listing.copies}
        report = MoverStatus(
            serial=self._heard,
            working=sorted(self._working()),
            progress=self._progress,
            pending=[
                (c.subject, c.tier, describe_failure(c, error) if error else None) for c, error in failed
            ],
            failures=[*mover.failures(), *self._losses()],
            blind=str(blind.error) if blind else None,
            damaged={id: str(error) for id, error in mover.damaged.errors.items()},
            replaced=self.orders.generation if self._is_replaced() else None,
            sealed=sorted(present - self._reported),
            shares=self.crew.shares(),
            needs_rescue=self.crew.needs_rescue(),
            warnings=[self._warnings.popleft() for _ in range(len(self._warnings))],
        )
        self._reported = present
        if report != self._last_report and not self.orphaned:
            self._last_report = report
            try:
                self._reports.write(encode(report))
                self._reports.flush()
            except OSError:
                self.orphan()


def _listen(service: MoverDaemon, lines: BinaryIO) -> None:
    for line in lines:
        if line.endswith(b"\n"):
            service.mover.post(partial(service.obey, MoverRequest(**json.loads(line))))
    service.mover.post(service.orphan)


def _step_back() -> None:
    """Training comes first. Linux shares the processors between sessions before it looks at nice."""
    os.nice(10)
    with suppress(OSError), open("/proc/self/autogroup", "w") as group:
        group.write("10")


def main() -> None:
    # A scheduler signals every process of a job, and the grace period is when the mover is needed most.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    _step_back()
    reports = os.fdopen(os.dup(1), "wb")
    reports.write(b"\n")  # Ends whatever was printed before.
    os.dup2(2, 1)  # What a driver prints must not end up among the reports.
    service = MoverDaemon(Policy.model_validate_json(sys.stdin.buffer.readline()), reports)
    for name in service.run.policy.save.on_signal:
        signal.signal(signal.Signals[name], signal.SIG_IGN)
    log.addHandler(service)
    spawn(partial(_listen, service, sys.stdin.buffer))
    service.serve(trainer=int(sys.argv[1]))
    os._exit(0)  # Threads may be stuck in a dead file system.
