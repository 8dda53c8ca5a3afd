"""Creates the objects behind one open Checkpointer, and keeps track of its last save."""

from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from tierctl.engine.api.handle import Handle
from tierctl.engine.api.rebuild import ReplicaRebuild
from tierctl.engine.api.reentrancy import CALLBACK, ReentrancyGuard
from tierctl.engine.api.schedule import SaveSchedule
from tierctl.engine.distributed.group import RankGroup
from tierctl.engine.distributed.inventory import Cluster
from tierctl.engine.distributed.store_group import OPENING, StoreGroup
from tierctl.engine.load.loader import LoadResult
from tierctl.engine.mover.client import MoverClient
from tierctl.engine.mover.events import check_callback
from tierctl.engine.save.commit import CommitResult
from tierctl.engine.save.coordinator import Shares, newest_on_all_nodes
from tierctl.engine.save.directory import FolderSaver
from tierctl.engine.save.generation import GenerationGuard
from tierctl.engine.save.request import SaveRequest
from tierctl.engine.save.saver import Saver
from tierctl.engine.state.shards.process_group import open_ranks
from tierctl.engine.storage.journal import Event, OnEvent
from tierctl.engine.storage.run import LISTING_TIMEOUT, Run
from tierctl.errors import Error
from tierctl.policies.config.schema import Policy
from tierctl.tiers.format.manifest import Record
from tierctl.tiers.util.deadline import Deadline
from tierctl.tiers.util.log import ignoring


class Runtime:
    """The objects that a Checkpointer uses on one rank. All ranks create theirs at the same time."""

    def __init__(self, policy: Policy, *, distributed: bool, on_event: OnEvent | None = None) -> None:
        check_callback(on_event)
        self.calls = ReentrancyGuard()
        callback = None if on_event is None else self.calls.entering(CALLBACK)(on_event)
        self.run = run = Run(policy, training=True)
        self.group = group = open_ranks(policy.save.timeout) if distributed else RankGroup()
        self.mover = mover = MoverClient(run, group, callback)
        with ExitStack() as on_failure:
            on_failure.callback(lambda: mover.events.close(0))
            on_failure.callback(mover.close, 0)
            on_failure.callback(group.leave, "could not open its Checkpointer")
            if isinstance(group, StoreGroup):
                group.discover_nodes()
                mover.connect(group)
            self.cluster = Cluster(run, group, mover.network)
            self.cluster.gather_listings(OPENING, LISTING_TIMEOUT)
            self.generation = GenerationGuard(self.cluster, group) if group.is_first else None
            self.schedule = SaveSchedule(policy, group, mover, self.calls)
            on_failure.pop_all()
        for model in (Record, Event):  # Otherwise the first restore or commit would build their validators.
            model.model_rebuild()
        self.saver = Saver(run, group, mover, self.generation)
        self.folders = FolderSaver(self.saver.committer, self.saver.pool)
        self.rebuild = ReplicaRebuild(run, self.cluster, group, mover)
        self.last_save: Handle | None = None
        self.last_commit: CommitResult | None = None
        """The newest commit that is known to have succeeded."""
        self._is_last_save_checked = True
        self.state_to_warm_up: Mapping[Any, Any] | None = None
        """The state that `restore` was given, until memory is reserved for it or it is saved."""

    def track(self, request: SaveRequest, committing: Future[CommitResult]) -> Handle:
        """Records a save whose commit has started, and ends the measurement of its stall."""
        handle = Handle(request.step, committing, self.run, self.mover, self.saver.fence, self.calls)
        self.last_save = handle
        self._is_last_save_checked = False
        self.schedule.reset(request.step, committing)
        request.end_stall()
        return handle

    def wait_for_commit(self, timeout: float | None = None) -> None:
        """Waits for the commit of the last save, and raises if that has failed."""
        if self.last_save:
            self.last_commit = self.last_save.committed(timeout)

    def prepare_to_save(self) -> None:
        """Waits for the last save. Its failure is raised here only once, so that later saves can succeed."""
        self.saver.remove_fence()
        self.rebuild.start()
        if not self._is_last_save_checked:
            try:
                with self.group.stalling():  # The wait must end before the training's collectives time out.
                    self.wait_for_commit()
            finally:
                self._is_last_save_checked = True

    def prepare_to_restore(self) -> None:
        """Waits for the last save. If that fails, the next `save`, `wait` or `close` raises."""
        self.saver.remove_fence()
        with ignoring(Error, doing="waiting for the last save"):
            self.wait_for_commit()

    @contextmanager
    def recording_failed_restore(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            self.mover.record(Event(action="restore", error=str(error)))
            raise

    def record_restore(self, result: LoadResult[Any], *, is_own: bool) -> None:
        """Records a restore. The id and the tier of a source's checkpoint would mean nothing in this run."""
        restored = result.restored
        event = partial(Event, action="restore", bytes=result.bytes_read, seconds=result.seconds)
        if is_own:
            self.mover.record(event(checkpoint=restored.id, tier=restored.tier))
        else:
            self.mover.record(event(step=restored.step, reason="the run starts from a source"))

    def wait(self, deadline: Deadline) -> None:
        """Waits for all of the job's background work. Every rank calls this."""
        self.wait_for_commit(deadline.left)
        if self.last_commit:
            self.drain("wait", self.last_commit, deadline)
        elif not self.last_save:
            self.rebuild.complete("wait", deadline)

    def drain(self, call: str, last: CommitResult, deadline: Deadline, *, is_final: bool = False) -> None:
        """Waits until no node's mover has work left. With `is_final`, every `auto` tier takes `last`.

        Every rank calls it. Several nodes drain twice, since a mover deletes an old copy only once it knows
        that all nodes have the next checkpoint.
        """

        def drain_this_node() -> Shares | None:
            (self.mover.finish if is_final else self.mover.drain)(last.id, deadline)
            return self.mover.shares

        def collectives() -> None:
            whole = self.group.collective(call, drain_this_node, newest_on_all_nodes)
            if self.group.node_count > 1:
                self.group.collective(call, partial(self.mover.drain, last.id, deadline, whole=whole))

        self.group.within(deadline.left, call, collectives)
