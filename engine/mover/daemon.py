"""The mover's process, which copies and deletes a job's checkpoints on one node.

It reads requests from stdin and writes statuses to stdout. If the trainer dies or closes, it finishes
its plan and exits.
"""

import gc
import logging
import os
import signal
import sys
import time
from collections import deque
from concurrent.futures import Future, wait
from contextlib import suppress
from datetime import datetime, timezone
from functools import partial
from typing import BinaryIO

from tierctl.engine.memory.slots import remove_orphans
from tierctl.engine.mover.compaction import compact
from tierctl.engine.mover.early_drain import EarlyDrain, SlotProgress
from tierctl.engine.mover.executor import Executor, NodeRole
from tierctl.engine.mover.part_uploader import PartUploader
from tierctl.engine.mover.protocol import MoverRequest, MoverSetup, MoverStatus, PendingCopy, decode, encode
from tierctl.engine.mover.replication import ReplicaServer, Replicator
from tierctl.engine.mover.status import LogBuffer, ProgressCounter, describe_losses
from tierctl.engine.mover.workers import Workers
from tierctl.engine.storage.journal import MAX_BACKLOG, Event
from tierctl.engine.storage.run import LISTING_TIMEOUT, Run
from tierctl.errors import Error
from tierctl.policies.config.schema import Policy
from tierctl.policies.planning.actions import Action, Copy, Delete, Rebuild, Replicate
from tierctl.policies.planning.context import Request
from tierctl.policies.planning.room import room_in
from tierctl.policies.planning.scope import Scope
from tierctl.policies.planning.tasks import Failure, Postponed, describe_failure
from tierctl.tiers.format.leases import LASTING
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.util.log import ignoring, log
from tierctl.tiers.util.threads import spawn

# The age in seconds at which a tier is listed again: when idle, on a request, and while it has a lease.
_IDLE_AGE, _REQUEST_AGE, _LEASE_AGE = 120.0, 5.0, 2.0
_SHARES_IN_STATUS = 16
_NICE = 10


class MoverDaemon:
    """Passes the trainer's requests to the scheduler, runs the workers, and reports back.

    In a job on many nodes, node 0's mover is the leader, and only it acts on the shared tiers. The others,
    called followers, only list those tiers, and upload their parts when the leader asks. All methods but
    `_read_requests` run on the thread of `serve`.
    """

    def __init__(self, policy: Policy, setup: MoverSetup, logs: LogBuffer) -> None:
        self._run = run = Run(policy, training=True)
        self._setup = setup
        self._logs = logs
        self._auto = {tier.name for tier in policy.tiers if tier.promote == "auto"}
        self._request = MoverRequest()
        self._trainer_gone = False
        """Whether the trainer has closed or died, so that no further request comes."""
        self._unplanned: deque[tuple[MoverRequest, float]] = deque()
        """The requests that the plan does not yet take into account, and when each came."""
        self._planned_serial = -1
        self._last_status = MoverStatus()
        self._reported_copies: set[tuple[str, str]] = set()
        self._progress = ProgressCounter()
        self._is_memory_tight = False
        """Whether the last deletion from memory was forced, because a save was waiting for the space."""
        self._prepared_eviction: str | None = None
        self._replicator = Replicator(run, setup)
        self._compaction: Future[None] | None = None
        self._role = NodeRole(
            purpose="move",
            is_leader=setup.nodes > 1 and setup.node == 0,
            is_follower=setup.node > 0,
            replicator=self._replicator,
            generation=lambda: self._request.generation,
            may_continue=lambda copy: copy.urgent or not self._scheduler.is_flushing,
        )
        self._executor = Executor(run, self._progress.meter, role=self._role)
        self._events: deque[Event] = deque(maxlen=MAX_BACKLOG)
        """The events that no status has taken to the trainer yet."""
        self._executor.journal.on_record = self._events.append
        self._executor.journal.collects = True
        self._workers = Workers(self._executor, retries=True, on_done=self._done, on_failure=self._failed)
        self._scheduler = self._workers.scheduler
        self._replica_server = ReplicaServer(run, *setup.listener, setup.nodes) if setup.listener else None
        self._early_drain = EarlyDrain(run)
        self._uploaders: dict[str, PartUploader] = {}
        """On a follower, one for each shared tier."""

    def serve(self, requests: BinaryIO, statuses: BinaryIO, trainer: int) -> None:
        """Works until the trainer, whose process id is `trainer`, has closed or died and no work is left."""
        spawn(partial(self._read_requests, requests))
        while not self._trainer_gone or self._working() or self._is_needed_by_others():
            self._workers.turn(0.5)
            if os.getppid() != trainer:
                self._on_trainer_gone()
            self._relist_old_listings()
            self._prepare_eviction()
            working = self._working()
            self._early_drain.observe(self._scheduler.inventory, working)
            self._start_compaction()
            self._expect_calls()
            may_be_killed = self._trainer_gone or self._request.final or self._request.flush
            self._executor.journal.write_collected(expects_more=bool(working) and not may_be_killed)
            self._send_status(statuses, trainer)
        self._executor.journal.flush()
        if self._compaction:
            wait([self._compaction], LISTING_TIMEOUT)
        for tier in self._run.tiers.values():
            if tier.driver.in_memory:
                with ignoring(Error, doing="removing the slots of dead ranks"):
                    remove_orphans(tier)
        self._send_status(statuses, trainer)

    def _send_status(self, statuses: BinaryIO, trainer: int) -> None:
        """Sends the status if it has changed or has log records, as long as the trainer is alive.

        A trainer that has closed still reads logs and events. After its death, the pipe could fill up.
        """
        status = self._status()
        if (status.logs or status != self._last_status) and os.getppid() == trainer:
            self._last_status = status
            with suppress(OSError):  # The trainer is exiting.
                statuses.write(encode(status))
                statuses.flush()

    def _read_requests(self, requests: BinaryIO) -> None:
        """Runs on a thread of its own, and posts each request to the thread of `serve`."""
        for line in requests:
            if line.startswith(b'{"snapshot"') and line.endswith(b"\n"):
                self._early_drain.update(decode(SlotProgress, line))
            elif line.endswith(b"\n"):
                self._workers.post(partial(self._apply, decode(MoverRequest, line)))
        self._workers.post(self._on_trainer_gone)

    def _apply(self, new: MoverRequest) -> None:
        scheduler, now = self._scheduler, time.monotonic()
        old, self._request = self._request, new
        for event in new.events:
            self._executor.journal.append(event)
            if event.action == "save" and event.tier and event.checkpoint and not event.error:
                self._run.tiers[event.tier].reported_sealed = [event.checkpoint]
        if new.final and not old.final:  # Training has ended, and a preempted job has little time.
            _set_session_nice(0)
        if new.attempt != old.attempt:
            scheduler.try_again(self._auto | ({new.commit_tier} if new.commit_tier else set()))
            scheduler.relist(name for name in self._run.tiers if not scheduler.inventory[name].error)
            scheduler.read_damaged_again(now, is_last_chance=new.final != old.final)
        self._unplanned.append((new, now))
        scheduler.relist([self._commit_tier(new)])
        scheduler.relist_older_than(_REQUEST_AGE, now)
        self._plan_for(new)

    def _plan_for(self, new: MoverRequest) -> None:
        policy, scheduler = self._run.policy, self._scheduler
        request = Request(
            final=new.final,
            evict=new.evict,
            incoming=(new.commit_tier, new.incoming) if new.commit_tier and new.incoming else None,
            release=frozenset(tier.name for tier in policy.tiers if tier.is_memory and new.release),
            flush=new.flush,
            cluster=self._replicator.cluster_state(new) if self._setup.nodes > 1 else None,
        )
        if new.only_rebuilds:
            scheduler.update(Scope(replicas=frozenset(self._run.tiers)), request)
            return
        leads = self._setup.node == 0
        scope = Scope.job(policy, request, generation=new.generation, leads=leads, flush_only=new.flush_only)
        scheduler.update(scope, request)
        for name, tier in self._run.tiers.items():
            if not (leads or tier.driver.per_node or name in self._uploaders):
                relist = partial(self._workers.post, partial(scheduler.relist, [name]))
                self._uploaders[name] = PartUploader(self._run, tier, self._role, relist, self._progress.add)

    def _on_trainer_gone(self) -> None:
        """Handles the trainer's close or death: lists the tiers and retries failed work one last time.

        The trainer may have died just after sealing a copy, without notifying the mover.
        """
        if self._trainer_gone:
            return
        self._trainer_gone = True
        self._logs.print_warnings()
        self._scheduler.try_again(self._auto)
        self._scheduler.read_damaged_again(time.monotonic(), is_last_chance=not self._request.final)
        self._scheduler.stop_retrying()
        if self._replica_server:
            self._replica_server.expect_requests()
        for uploader in self._uploaders.values():
            uploader.wake()

    def _done(self, action: Action) -> None:
        self._progress.add(1)
        if isinstance(action, Rebuild):
            self._plan_for(self._request)
        if isinstance(action, Delete) and self._run.tiers[action.tier].driver.in_memory:
            self._is_memory_tight = action.forced

    def _failed(self, failure: Failure) -> None:
        log.warning("%s", failure)
        tier, action, error = failure
        if action is None or isinstance(error, Postponed):  # The executor records the other failures.
            kind, subject = (action.kind, action.subject) if action else ("list", None)
            self._executor.journal.record(Event(action=kind, checkpoint=subject, tier=tier, error=str(error)))

    def _working(self) -> set[str]:
        """The tiers with work left. A tier that only commands fill does not count if it is down or slow."""
        scheduler, now = self._scheduler, time.monotonic()
        down = {tier for tier in self._run.tiers if scheduler.listing_error(tier)}
        slow = {tier for tier, since in scheduler.listing_since.items() if now - since > LISTING_TIMEOUT}
        slow -= {self._run.home.name, *(action.tier for action in scheduler.todo)}
        return scheduler.working() - ((down | slow) - self._auto)

    def _commit_tier(self, request: MoverRequest) -> str:
        return request.commit_tier or next(iter(self._run.tiers))

    def _relist_old_listings(self) -> None:
        if not self._trainer_gone:
            scheduler, own = self._scheduler, self._run.tiers.keys() - self._uploaders.keys()
            leased = {t for t in own if any(s.purpose not in LASTING for s in scheduler.inventory[t].leases)}
            scheduler.relist_older_than(_IDLE_AGE, time.monotonic())
            scheduler.relist_older_than(_LEASE_AGE, time.monotonic(), among=leased)

    def _prepare_eviction(self) -> None:
        """If the next save will need the oldest checkpoint's memory, starts its read-back while idle."""
        memory, inventory = self._run.policy.tiers[0], self._scheduler.inventory
        copies = inventory[memory.name].copies.values()
        if not (memory.is_memory and copies) or self._trainer_gone or self._request.final or self._working():
            return
        oldest = min(copies, key=lambda copy: copy.position)
        is_tight = self._is_memory_tight or room_in(memory, inventory[memory.name]) < oldest.footprint
        if is_tight and oldest.id != self._prepared_eviction and len(inventory.sources(oldest.id)) > 1:
            self._prepared_eviction = oldest.id
            self._scheduler.prepare_eviction(oldest.id, datetime.now(timezone.utc))

    def _start_compaction(self) -> None:
        """Compacts earlier jobs' marks in the background, once this job has saved and home is listed."""
        if self._compaction or not self._request.generation or self._request.flush_only:
            return
        if not (inventory := self._scheduler.inventory)[self._run.home.name].error:
            self._compaction = spawn(partial(compact, self._run, inventory, leads=self._setup.node == 0))

    def _status(self) -> MoverStatus:
        scheduler, request = self._scheduler, self._request
        # A request counts once its tier has been listed after it, so that the plan knows its checkpoint.
        while self._unplanned and scheduler.is_planned:
            oldest, arrived = self._unplanned[0]
            if scheduler.listed_at.get(self._commit_tier(oldest), 0) < arrived:
                break
            self._planned_serial = self._unplanned.popleft()[0].serial
        pending = {}
        for copy in (*scheduler.running, *scheduler.todo):
            if isinstance(copy, Copy | Replicate):
                error = scheduler.failure_of(copy)
                failure = describe_failure(copy, error) if error else None
                pending[copy.kind, copy.subject, copy.tier] = PendingCopy(copy.subject, copy.tier, failure)
        listings = scheduler.inventory.listings.items()
        copies = {(id, tier) for tier, found in listings for id in (*found.copies, *found.weights_only)}
        sealed, self._reported_copies = copies - self._reported_copies, copies
        listing_error = scheduler.listing_error(self._commit_tier(request))
        urgent = {copy.subject for copy in self._leaders_copies() if copy.urgent}
        return MoverStatus(
            serial=self._planned_serial,
            working=sorted(self._working()),
            progress=self._progress.value,
            pending=list(pending.values()),
            failures=[*scheduler.failures(), *describe_losses(scheduler)],
            listing_error=str(listing_error) if listing_error else None,
            damaged={id: str(error) for id, error in scheduler.damaged.items()},
            replaced=request.generation if scheduler.is_replaced else None,
            sealed=sorted(sealed),
            shares=self._complete_shares() if self._setup.nodes > 1 else {},
            needs_flush=scheduler.request.evict if scheduler.request.evict in urgent else None,
            logs=self._logs.take(),
            events=[self._events.popleft() for _ in range(len(self._events))],
        )

    # For a job on many nodes

    def _leaders_copies(self) -> list[Copy]:
        """On a follower, the copies for which the leader will probably ask, judging by its own plan."""
        planned = self._scheduler.out_of_scope if self._uploaders else ()
        return [action for action in planned if isinstance(action, Copy) and action.needs_all_nodes]

    def _expect_calls(self) -> None:
        """Tells each uploader for which checkpoints to expect a "call" lease from the leader."""
        for name, uploader in self._uploaders.items():
            copies = (copy for copy in self._leaders_copies() if copy.tier == name)
            uploader.expect({copy.subject for copy in copies if copy.urgent or name in self._auto})

    def _is_needed_by_others(self) -> bool:
        """Whether the leader or a node that keeps replicas is being served, or may still ask."""
        own = {t.name: self._own_shares(t.name, weights=t.takes_only_weights) for t in self._run.policy.tiers}
        newest = {tier: shares[-1].id for tier, shares in own.items() if shares}
        is_serving = bool(self._replica_server and self._replica_server.is_needed(newest))
        return is_serving or any(uploader.is_needed for uploader in self._uploaders.values())

    def _complete_shares(self) -> dict[str, list[str]]:
        found = {}
        for tier in self._run.policy.training_tiers:
            damaged, shares = self._scheduler.inventory[tier.name].damaged, self._own_shares(tier.name)
            if ids := [c.id for c in shares if (tier.replicas == 1 or c.spare) and c.id not in damaged]:
                found[tier.name] = ids[-_SHARES_IN_STATUS:]
        return found

    def _own_shares(self, tier: str, *, weights: bool = False) -> list[Manifest]:
        """This job's shares on a tier, oldest first. With `weights`, also those that are only weights."""
        listing = self._scheduler.inventory[tier]
        copies = [*listing.copies.values(), *(listing.weights_only.values() if weights else ())]
        own = (copy for copy in copies if copy.held and copy.position.generation == self._request.generation)
        return sorted(own, key=lambda copy: copy.position)


def _set_session_nice(value: int) -> None:
    """Sets the session's share of the processors, which Linux applies before a process's own nice value.

    Unlike that value, it can be lowered again without privileges.
    """
    with suppress(OSError), open("/proc/self/autogroup", "w") as group:
        group.write(str(value))


def main() -> None:
    """The entry point of the process. Its first argument is the trainer's process id."""
    # A cluster scheduler signals every process of a job, and the mover is needed most in the grace period.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    os.nice(_NICE)
    _set_session_nice(_NICE)
    statuses = os.fdopen(os.dup(1), "wb")
    statuses.write(b"\n")  # Ends any line that Python's start-up has printed.
    os.dup2(2, 1)  # What a driver prints must not mix with the statuses.
    log.addHandler(logs := LogBuffer())
    log.setLevel(logging.DEBUG)
    log.propagate = False
    policy = Policy.model_validate_json(sys.stdin.buffer.readline())
    for name in policy.save.on_signal:
        signal.signal(signal.Signals[name], signal.SIG_IGN)
    daemon = MoverDaemon(policy, decode(MoverSetup, sys.stdin.buffer.readline()), logs)
    gc.freeze()
    gc.enable()
    daemon.serve(sys.stdin.buffer, statuses, trainer=int(sys.argv[1]))
    os._exit(0)  # Threads may be stuck in a dead file system.
