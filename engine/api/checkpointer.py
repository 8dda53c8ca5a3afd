"""The Checkpointer, which a training loop calls to save and restore its state."""

from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, SupportsIndex

from tierctl.engine.api.handle import Handle
from tierctl.engine.api.runtime import Runtime
from tierctl.engine.api.shutdown import Shutdown
from tierctl.engine.distributed.errors import as_failure
from tierctl.engine.load.directory import FolderRestorer
from tierctl.engine.load.live_state import StateTargets
from tierctl.engine.load.loader import Restored, Target
from tierctl.engine.load.starting_point import StartingPoint, TargetContext, name_of_restore
from tierctl.engine.save.request import SaveRequest, as_size
from tierctl.engine.state.devices import gpu
from tierctl.engine.state.flatten.selection import Paths
from tierctl.engine.state.flatten.tree import has_optimizer, require_mapping
from tierctl.engine.state.restore.base_restore import Outcome
from tierctl.engine.state.restore.changes import Changes, Rename
from tierctl.engine.storage.journal import OnEvent
from tierctl.errors import Error, SaveFailed
from tierctl.policies.config.load import PolicySource, load_policy
from tierctl.policies.planning.generations import durability_warning
from tierctl.policies.planning.lineage import LATEST, Name, is_latest
from tierctl.tiers.util.deadline import Deadline
from tierctl.tiers.util.log import ignoring
from tierctl.tiers.util.threads import failed


class Checkpointer:
    """Saves and restores the training state of one run. Use it in a `with` block, or call `close`.

        with tierctl.Checkpointer("run.yaml") as ckpt:
            restored = ckpt.restore(state)
            for step in range(restored.step + 1 if restored else 1, steps + 1):
                train_step()
                if ckpt.due(step):
                    ckpt.save(step, state)

    Args:
        policy: The path of a policy file, a dict with the same content, or a `Policy`.
        distributed: Under torch.distributed, every rank opens a Checkpointer and makes the same calls in
            the same order. Pass False for a Checkpointer that one process uses alone.
        on_event: Called with an `Event` for each of the job's saves, copies, deletions, restores, failures
            and preemptions. Only rank 0 calls it, in order, on a thread that training never waits for.

    Attributes:
        policy: The loaded `Policy`.
        restored: What the last `restore` or `restore_dir` found.
    """

    def __init__(
        self, policy: PolicySource, *, distributed: bool = True, on_event: OnEvent | None = None
    ) -> None:
        self.policy = load_policy(policy)
        self.restored: Restored | None = None
        self._runtime = runtime = Runtime(self.policy, distributed=distributed, on_event=on_event)
        self._exclusive = runtime.calls.exclusive
        self._starting_point = StartingPoint(runtime.cluster, runtime.group)
        self._targets = StateTargets(runtime.group)
        self._shutdown = Shutdown(runtime)
        if runtime.group.size > 1 or on_event is not None:
            self._shutdown.register_at_exit()

    def __enter__(self) -> "Checkpointer":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Closes. After an exception, it completes the saves and keeps the memory copy for a restart."""
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
        else:
            self._shutdown.close_after_failure(f"failed with {as_failure(error)[1]}")

    # Saving

    def due(self, step: int) -> bool:
        """Whether `save.every` or a preemption signal asks for a save now. All ranks get the same answer."""
        is_due = self._runtime.schedule.is_due(step)
        if self._runtime.state_to_warm_up is not None and not is_due:
            self._warm_up()
        return is_due

    @property
    def stopping(self) -> bool:
        """Whether `due` has reported a signal of `save.on_signal`. The loop should save, and then end."""
        return self._runtime.schedule.stopping

    def save(
        self,
        step: SupportsIndex,
        state: Mapping[Any, Any],
        metrics: Mapping[str, Any] | None = None,
        pin: str | None = None,
        *,
        tags: Mapping[str, str] | None = None,
    ) -> Handle:
        """Takes a snapshot of `state` as it is now, and stores it in the background.

        Args:
            step: The training step, a whole number of at least 0.
            state: A dict of modules, optimizers, other objects with a `state_dict`, tensors and plain data.
            metrics: Numbers or one-element tensors by name, for the keep rules and for `tierctl ls`.
            pin: A label that names the checkpoint and keeps it until `tierctl unpin`.
            tags: Short texts by name, such as the id of a tracker's run. Those of rank 0 are stored.

        Raises:
            SaveFailed: The previous checkpoint was sealed on no tier. The next call can succeed.
            Unsupported: The state holds a value that cannot be saved.
            Refused: The job has not restored and the run is already at or past `step`, or a failed restore
                has partly overwritten the state.
            Replaced: Another job or a rollback has taken over the run.
        """
        request = SaveRequest.of(step, metrics, pin, tags)
        runtime = self._runtime
        with self._saving("save", request):
            if runtime.schedule.is_preempted and runtime.saver.pool:
                runtime.saver.pool.stop_preparing()  # This is the last save, so no next slot is needed.
            return runtime.track(request, runtime.saver.save(request, state))

    @contextmanager
    def save_dir(
        self,
        step: SupportsIndex,
        metrics: Mapping[str, Any] | None = None,
        pin: str | None = None,
        *,
        size: int | str | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> Iterator[Path]:
        """Yields an empty folder on the fastest tier with room, for code that writes its own files.

        If the block ends without an exception, what all ranks have written there becomes the checkpoint.
        `size` is about how much each node will write, such as "20GB". The other arguments are as for `save`.
        """
        request = SaveRequest.of(step, metrics, pin, tags)
        saving = self._runtime.folders.saving(request, as_size(size), partial(self._runtime.track, request))
        with self._saving("save_dir", request), saving as path:
            yield path

    @contextmanager
    def _saving(self, method: str, request: SaveRequest) -> Iterator[None]:
        """Wraps a save. Waits for the previous commit, and checks that this job may save the step."""
        runtime = self._runtime
        with self._exclusive(method):
            self._targets.require_intact()
            request.renames = self._targets.renames
            runtime.state_to_warm_up = None
            runtime.prepare_to_save()
            try:
                with runtime.group.working(request.call):
                    if runtime.generation:
                        runtime.generation.check_save(request.step)
                    runtime.mover.raise_if_replaced()
                    self._shutdown.register_at_exit()
                    yield
            except Error as error:
                # The other ranks learn of the failure at their next call, where this rank must raise too.
                if runtime.group.size > 1 and method == "save":
                    lost = SaveFailed(f"step {request.step} was sealed on no tier: {error}")
                    runtime.track(request, failed(lost))
                raise

    def _warm_up(self) -> None:
        """Starts to reserve memory for the first save of the state that `restore` was given."""
        state, self._runtime.state_to_warm_up = self._runtime.state_to_warm_up, None
        if state is not None:
            self._shutdown.register_at_exit()
            self._runtime.rebuild.start()
            with ignoring(Exception, doing="reserving memory for the first save"):  # `save` will raise it.
                self._runtime.saver.warm_up(state)

    # Restoring

    def restore(
        self,
        state: MutableMapping[Any, Any],
        checkpoint: Name = LATEST,
        only: Paths = None,
        skip: Paths = None,
        source: PolicySource | None = None,
        *,
        strict: bool = True,
        rename: Rename | None = None,
        resize: Paths = None,
    ) -> Restored | None:
        """Loads a checkpoint into `state`, and returns which one it was, or None for a new run.

        Args:
            state: A dict as for `save`. Objects and tensors are filled in place; plain values are replaced.
            checkpoint: "latest", a step, an id or a pin's label. If "latest" cannot be read from any tier,
                an older checkpoint is used, with a warning.
            only: The paths to restore, such as "model" or ["model.head", "optim"]. The default is all.
            skip: The paths to leave as they are.
            source: What to start from while this run has no checkpoint: another run's policy or folder, or
                the path or URL of a DCP, Trainer, safetensors or `torch.save` checkpoint. `checkpoint`,
                `only` and `skip` then describe that start, and do not apply to a resume.
            strict: With False, paths that only the state or only the checkpoint has are left out, and are
                listed in the result.
            rename: The present path for each saved one that has changed, such as {"model.fc": "model.head"}.
            resize: The paths of tensors that may have another shape now. The overlap is filled.

        `strict`, `rename` and `resize` do nothing once the run's own checkpoints fit the state.

        Raises:
            NotFound: No checkpoint has that name.
            Mismatch: The checkpoint does not fit `state`.
            Corrupt, TierError: The checkpoint cannot be read. The run is then never treated as new.
        """
        require_mapping(state)
        # An iterator would be used up by the first checkpoint that is tried.
        only, skip = (list(paths) if isinstance(paths, Iterator) else paths for paths in (only, skip))
        changes = Changes.of(strict, rename, resize, has_source=source is not None)
        with self._exclusive("restore"):
            self._runtime.prepare_to_restore()
            filling = self._targets.begin(state, name_of_restore(checkpoint, source), changes)
            target = filling(only, skip, is_for_source=source is not None)
            restored = self._restore(checkpoint, source, target, resume_target=filling())
            if only is None and skip is None:
                self._runtime.rebuild.start_if_resuming()
            self._runtime.state_to_warm_up = state
            # A job that only evaluates needs no pool, so the warm-up otherwise waits for a call of `due`.
            # So it does for new parameters, which have no optimizer state yet.
            if restored and has_optimizer(state) and not restored.missing:
                has_resumed = source is not None and restored.run == self.policy.run
                is_as_saved = only is None and not (skip or restored.unexpected or restored.resized)
                if is_as_saved and (part_size := self._targets.part_size):
                    self._shutdown.register_at_exit()
                    self._runtime.saver.reserve(part_size, gpu.accelerators.any_engine)
                elif only is None or has_resumed:
                    self._warm_up()
            return restored

    @contextmanager
    def restore_dir(
        self, checkpoint: Name = LATEST, source: PolicySource | None = None
    ) -> Iterator[Path | None]:
        """Yields the verified files of a checkpoint from `save_dir` or `tierctl import`; None for a new run.

        The folder is for reading, and is removed after the block. The attribute `restored` tells which
        checkpoint it holds. The arguments are as for `restore`.
        """
        runtime = self._runtime
        call = name_of_restore(checkpoint, source)
        folder = FolderRestorer(runtime.run, runtime.group, runtime.saver.pool)
        target = nullcontext(Target(partial(folder.fill, call), call))
        try:
            with self._exclusive("restore_dir"):
                runtime.prepare_to_restore()
                restored = self._restore(checkpoint, source, target, resume_target=target)
                runtime.rebuild.start_if_resuming()
            yield folder.scratch.path if restored else None
            if restored and not runtime.calls.is_closed:
                with self._exclusive("restore_dir"):
                    runtime.prepare_to_restore()
                    runtime.group.collective("the end of restore_dir")
        finally:
            folder.scratch.close()

    def has_checkpoint(self) -> bool:
        """Whether `restore` would load a checkpoint or raise. It is False only for a new run."""
        with self._exclusive("has_checkpoint"):
            self._runtime.prepare_to_restore()
            return self._starting_point.has_checkpoint()

    def _restore(
        self, name: Name, source: PolicySource | None, target: TargetContext, resume_target: TargetContext
    ) -> Restored | None:
        """Loads the checkpoint, and records it as the one from which the next save continues."""
        runtime = self._runtime
        with runtime.recording_failed_restore():
            result, is_own = self._starting_point.load(name, source, target, resume_target)
        self.restored = self._shutdown.warning = None
        if result:
            self.restored, baseline = self._targets.finish(result)
            choice = result.choice if is_own else None
            if runtime.generation:
                as_latest = is_latest(name) or source is not None
                runtime.generation.restored(choice, as_latest=as_latest, source=self._starting_point.source)
            if choice:
                self._shutdown.warning = durability_warning(self.policy, choice.inventory, choice.checkpoint)
            runtime.saver.committer.divergence.restored(baseline)
            if is_own and runtime.saver.splitter and isinstance(result.value, Outcome) and result.value.base:
                runtime.saver.splitter.resume(*result.value.base)
            runtime.mover.forget_generation()
            runtime.record_restore(result, is_own=is_own)
            if is_own and not runtime.last_save:
                runtime.rebuild.plan(choice)
            runtime.schedule.reset(result.restored.step if is_own else None)
        return self.restored

    # Waiting and closing

    def fence(self) -> None:
        """Waits until a lazy snapshot no longer reads the state. An optimizer's step does this by itself."""
        if fence := self._runtime.saver.fence:
            fence.wait()

    def wait(self, timeout: float | None = None) -> None:
        """Waits until every save is on every `auto` tier that takes it, and the keep rules are applied.

        It also waits for the replicas, including those that were lost with a node and are being rebuilt.

        Raises:
            SaveFailed: A checkpoint did not reach one of those tiers.
            Timeout: `timeout` seconds have passed. If it is None: `save.timeout` has passed without progress.
        """
        with self._exclusive("wait"):
            self._runtime.wait(Deadline(timeout))

    def close(self, timeout: float | None = None) -> None:
        """Sends the last checkpoint to every `auto` tier, applies the keep rules, and frees the memory tier.

        It raises what `wait` raises; after a `Timeout`, copying continues in the background. Once `stopping`
        is true, `timeout` defaults to the rest of `save.grace`, and the first shared tier has priority.
        A second call does nothing.
        """
        if self.stopping and timeout is None:
            timeout = self._runtime.schedule.preemption.grace_left
        self._shutdown.close(Deadline(timeout), failure=None)
