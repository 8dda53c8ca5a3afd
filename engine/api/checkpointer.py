"""What a training loop calls."""

import atexit
import threading
from collections.abc import Iterator, Mapping, MutableMapping
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, SupportsIndex

from tierctl.engine.api.drain import Drainer
from tierctl.engine.api.handle import Handle, LastSave
from tierctl.engine.api.reentrancy import ReentrancyGuard
from tierctl.engine.api.schedule import SaveSchedule
from tierctl.engine.api.shutdown import Shutdown
from tierctl.engine.distributed.errors import as_failure
from tierctl.engine.distributed.group import RankGroup
from tierctl.engine.distributed.inventory import Cluster
from tierctl.engine.distributed.store_group import OPENING, StoreGroup
from tierctl.engine.load.directory import FolderRestorer
from tierctl.engine.load.live_state import StateTargets
from tierctl.engine.load.loader import Restored, Target
from tierctl.engine.load.starting_point import OpenTarget, StartingPoint, name_of_restore
from tierctl.engine.mover.node import Node
from tierctl.engine.save.commit import CommitResult
from tierctl.engine.save.directory import FolderSaver
from tierctl.engine.save.generation import GenerationGuard
from tierctl.engine.save.request import SaveRequest, as_size
from tierctl.engine.save.saver import Saver
from tierctl.engine.state.flatten.selection import Paths
from tierctl.engine.state.flatten.tree import has_optimizer, require_mapping
from tierctl.engine.state.shards.process_group import open_ranks
from tierctl.engine.storage.run import LISTING_TIMEOUT, Run
from tierctl.errors import Error, SaveFailed, UsageError
from tierctl.policies.config.load import PolicySource, load_policy
from tierctl.policies.planning.lineage import LATEST, Name, is_latest
from tierctl.policies.planning.succession import why_stranded
from tierctl.tiers.util.deadline import Deadline
from tierctl.tiers.util.log import log
from tierctl.tiers.util.threads import failed


class Checkpointer:
    """Saves and restores one run's training state. Use it in a `with` block, or call `close`."""

    def __init__(self, policy: PolicySource, *, distributed: bool = True) -> None:
        """Under torch.distributed, every rank opens one and calls it alike, unless `distributed` is False."""
        self.policy = load_policy(policy)
        self.restored: Restored | None = None
        """What the last `restore` or `restore_dir` found."""
        self._run = Run(self.policy, training=True)
        self._ranks = open_ranks(self.policy.save.timeout) if distributed else RankGroup()
        self._node = Node(self._run, self._ranks)
        with ExitStack() as undo:
            undo.callback(self._node.network.close)
            undo.callback(self._ranks.leave, "could not open its Checkpointer")
            if isinstance(self._ranks, StoreGroup):
                self._ranks.introduce()
                self._node.connect(self._ranks)
            self._cluster = Cluster(self._run, self._ranks, self._node.network)
            self._cluster.gather_listings(OPENING, LISTING_TIMEOUT)
            self._job = GenerationGuard(self._cluster, self._ranks) if self._ranks.is_first else None
            self._schedule = SaveSchedule(self.policy, self._ranks, self._node.mover)
            undo.pop_all()
        self._saver = Saver(self._run, self._ranks, self._node, self._job)
        self._folders = FolderSaver(
            self._run, self._ranks, self._node, self._saver.committer, self._saver.pool
        )
        self._drainer = Drainer(self._run, self._ranks, self._node)
        self._lock = threading.Lock()
        self._guard = ReentrancyGuard()
        self._closed = False
        self._closes_at_exit = False
        self._to_warm_up: Mapping[Any, Any] | None = None
        self._last = LastSave()
        self._stranded: str | None = None
        self._starting_point = StartingPoint(self._cluster, self._ranks)
        self._targets = StateTargets(self._ranks)
        if self._ranks.size > 1:
            self._close_at_exit()

    @property
    def stopping(self) -> bool:
        """Whether `due` has answered a signal of `save.on_signal`: the job is to save, and then to end."""
        return self._schedule.stopping

    def __enter__(self) -> "Checkpointer":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
        else:
            self._close_after_failure(f"failed with {as_failure(error)[1]}")

    def restore(
        self,
        state: MutableMapping[Any, Any],
        checkpoint: Name = LATEST,
        only: Paths = None,
        skip: Paths = None,
        source: PolicySource | None = None,
    ) -> Restored | None:
        """Fill the objects and tensors of `state` in place, and replace its plain values.

        Returns None for a new run. `only` and `skip` take paths such as "model" or "model.head".
        `source` is another run, whose `checkpoint` is used only while this run has none; `only` and
        `skip` then describe that start, and do not apply once this run resumes from its own.
        """
        require_mapping(state)
        # Each checkpoint that is tried goes through them anew.
        only, skip = (list(paths) if isinstance(paths, Iterator) else paths for paths in (only, skip))
        filling = partial(self._targets.filling, state, name_of_restore(checkpoint, source))
        with self._exclusively("restore"):
            restored = self._restore(
                checkpoint, source, lambda as_asked: filling(only, skip) if as_asked else filling()
            )
            self._to_warm_up = state
            is_whole = only is None or (source is not None and restored and restored.run == self.policy.run)
            if restored and is_whole and has_optimizer(state):  # A job that only evaluates needs no pool.
                self._warm_up()
            return restored

    @contextmanager
    def restore_dir(
        self, checkpoint: Name = LATEST, source: PolicySource | None = None
    ) -> Iterator[Path | None]:
        """The verified folder of a checkpoint that `save_dir` or `tierctl import` made; None for a new run.

        It is for reading, and gone after the block. `restored` tells which checkpoint it is.
        """
        folder = FolderRestorer(self._run, self._ranks, self._saver.pool)
        call = name_of_restore(checkpoint, source)
        target = Target(lambda reader: folder.fill(reader, call), call)
        try:
            with self._exclusively("restore_dir"):
                restored = self._restore(checkpoint, source, lambda _: nullcontext(target))
            yield folder.scratch.path if restored else None
            if restored and not self._closed:
                with self._exclusively("restore_dir"):
                    self._wait_for_commit()
                    self._ranks.collective("the end of restore_dir")
        finally:
            folder.scratch.close()

    def has_checkpoint(self) -> bool:
        """False for a new run alone: whether `restore` would give a checkpoint or an error."""
        with self._exclusively("has_checkpoint"):
            self._wait_for_commit()
            return self._starting_point.has_checkpoint()

    def due(self, step: int) -> bool:
        """Whether the policy's `save.every` or a signal asks for a save now; alike on all ranks."""
        due = self._schedule.is_due(step)
        if self._to_warm_up is not None and not due and not self._closed:
            self._warm_up()
        return due

    def save(
        self,
        step: SupportsIndex,
        state: Mapping[Any, Any],
        metrics: Mapping[str, Any] | None = None,
        pin: str | None = None,
    ) -> Handle:
        """Capture `state` as it is now. The rest happens in the background.

        `metrics` are numbers for the keep rules and for people; `pin` is a label that keeps the
        checkpoint for good. Raises if the checkpoint before this one was sealed nowhere.
        """
        facts = SaveRequest.of(step, metrics, pin)
        with self._saving("save", facts):
            if self._schedule.stop_step is not None and self._saver.pool:  # The grace is for this save.
                self._saver.pool.stop_preparing()
            return self._note_save(facts, self._saver.save(facts, state))

    @contextmanager
    def save_dir(
        self,
        step: SupportsIndex,
        metrics: Mapping[str, Any] | None = None,
        pin: str | None = None,
        *,
        size: int | str | None = None,
    ) -> Iterator[Path]:
        """A folder on the fastest tier with room. What all ranks have written there when the block ends
        well becomes the checkpoint. `size` is about how much each node will write, if that is known."""
        facts, expected = SaveRequest.of(step, metrics, pin), as_size(size)
        with (
            self._saving("save_dir", facts),
            self._folders.saving(facts, expected, partial(self._note_save, facts)) as path,
        ):
            yield path

    def fence(self) -> None:
        """Wait until a lazy snapshot no longer reads the state. An optimizer's step does so by itself."""
        if fence := self._saver.fence:
            fence.wait()

    def wait(self, timeout: float | None = None) -> None:
        """Block until every save is on every `auto` tier that takes it, and the keep rules are applied."""
        with self._exclusively("wait"):
            deadline = Deadline(timeout)
            self._last.await_commit(deadline.left)
            if self._last.committed:
                self._drainer.settle("wait", self._last.committed, deadline)

    def close(self, timeout: float | None = None) -> None:
        """Send the last checkpoint to every `auto` tier, apply the keep rules, and free the memory tier.

        Once `stopping`, the rest of `save.grace` goes to the first tier that outlives the node.
        """
        grace = self._schedule.preemption.grace_left if self.stopping and timeout is None else timeout
        self._close(Deadline(grace), failure=None)

    def _restore(self, name: Name, source: PolicySource | None, target: OpenTarget[Any]) -> Restored | None:
        """The target gives the checkpoint's baseline for the divergence check, or None."""
        self._wait_for_commit()
        result, is_own = self._starting_point.load(name, source, target)
        self.restored, self._stranded = result.restored if result else None, None
        if result:
            choice = result.choice if is_own else None
            if self._job:
                self._job.restored(choice, as_latest=is_latest(name) or source is not None)
            if choice:
                self._stranded = why_stranded(self.policy, choice.inventory, choice.checkpoint)
            self._saver.restored(result.value)
            self._node.generation = None
            self._schedule.reset(result.restored.step if is_own else None)
        return self.restored

    @contextmanager
    def _saving(self, method: str, facts: SaveRequest) -> Iterator[None]:
        with self._exclusively(method):
            self._targets.require_unmixed()
            self._to_warm_up = None
            self._saver.lower_fence()
            self._last.account_for()
            try:
                with self._ranks.working(facts.call):
                    if self._job:
                        self._job.admit(facts.step)
                    self._node.raise_if_replaced()
                    self._close_at_exit()
                    yield
            except Error as error:
                # The others hear of it at their next call, and all must then raise.
                if self._ranks.size > 1 and method == "save":
                    self._note_save(
                        facts, failed(SaveFailed(f"step {facts.step} was sealed on no tier: {error}"))
                    )
                raise

    def _note_save(self, facts: SaveRequest, committing: Future[CommitResult]) -> Handle:
        handle = Handle(facts.step, committing, self._run, self._node, self._saver.fence, self._guard)
        self._last.note(handle)
        self._schedule.reset(facts.step, committing)
        facts.stall.end()
        return handle

    def _close_at_exit(self) -> None:
        if not self._closes_at_exit:
            self._closes_at_exit = True
            atexit.register(self._close_after_failure)

    def _close_after_failure(self, failure: str = "ended without closing its Checkpointer") -> None:
        """The saves are still carried through, but the memory copy stays for a quick restart."""
        try:
            self._close(Deadline(None), failure)
        except Error as error:
            log.warning("%s", error)

    def _close(self, deadline: Deadline, failure: str | None) -> None:
        if self._closed or self._guard.is_forked:
            return
        with self._exclusively("close"):
            self._closed, self._to_warm_up = True, None
            atexit.unregister(self._close_after_failure)
            if self._stranded and not self._last.handle:
                log.warning("%s", self._stranded)
            closer = Shutdown(self._ranks, self._node, self._saver, self._drainer, self._schedule, self._last)
            closer.close(deadline, failure)

    def _wait_for_commit(self) -> None:
        self._saver.lower_fence()
        with suppress(Error):  # It was logged, and the next save, wait or close raises it.
            self._last.await_commit(None)

    def _warm_up(self) -> None:
        state, self._to_warm_up = self._to_warm_up, None
        if state is not None:
            self._close_at_exit()
            with suppress(Exception):  # Whatever is wrong with the state, `save` will say.
                self._saver.warm_up(state)

    @contextmanager
    def _exclusively(self, method: str) -> Iterator[None]:
        with self._guard.entering(method), self._lock:
            if self._closed:
                raise UsageError(f"{method} was called after close")
            yield
