"""Lets Lightning use the paths `tierctl://RUN/CHECKPOINT`, through a CheckpointIO and a file system."""

import io
import signal
from contextlib import AbstractContextManager, nullcontext
from datetime import datetime, timezone
from functools import partial
from typing import Any

import fsspec
import torch
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.io import CheckpointIO, TorchCheckpointIO
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from lightning.pytorch.utilities import rank_zero_info

from tierctl.engine.api.handle import Handle
from tierctl.engine.api.preemption import Listener, Preemption
from tierctl.engine.integrations.imported import ResumingCheckpointer
from tierctl.engine.integrations.lightning import imported
from tierctl.engine.integrations.lightning.exact_resume.loops import POSITIONS
from tierctl.engine.integrations.lightning.format import IS_SHARDED, KEYS, OPTIMIZERS, to_checkpoint, to_state
from tierctl.engine.integrations.lightning.optimizers import NAMES, match_by_name, parameter_names
from tierctl.engine.integrations.lightning.ranks import TrainerRanks
from tierctl.engine.integrations.lightning.sharded import STRATEGIES, ShardedState
from tierctl.engine.load.loader import Restored
from tierctl.engine.load.standalone import load, read_tree
from tierctl.engine.state.flatten.parameters import AnnotatedState
from tierctl.engine.state.restore.targets import HostState
from tierctl.engine.storage.journal import OnEvent
from tierctl.engine.storage.run import LISTING_TIMEOUT, Run
from tierctl.errors import NotFound, Refused, UsageError
from tierctl.policies.config.load import PolicySource
from tierctl.policies.config.schema import Policy
from tierctl.policies.planning.lineage import LATEST, Lineage, Name

_SCHEME = "tierctl://"

BEST = "<best>"
"""A placeholder for the latest checkpoint's `best_model_path`, in a process that has not trained."""

# Keyed by run name. Lightning passes only a path, so the policy is looked up by the run in that path.
_runs: dict[str, "TieredCheckpointIO"] = {}


class _NewRun(NotFound):
    """The run has no checkpoint to resume from."""


def load_checkpoint(policy: PolicySource, checkpoint: Name = LATEST) -> dict[str, Any]:
    """Returns the dict that a .ckpt file would hold. Pass it to `torch.save` to make such a file."""
    try:
        return to_checkpoint(load(policy, checkpoint))
    except UsageError:
        if found := imported.read_import(policy, checkpoint):
            return found
        raise


class TieredCheckpointIO(CheckpointIO):
    """Saves and loads `tierctl://` paths, and passes others to the trainer's previous CheckpointIO.

    TieredCheckpoint installs it.
    """

    def __init__(self, policy: Policy, on_event: OnEvent | None = None) -> None:
        self.policy = policy
        self._on_event = on_event
        self.ranks = TrainerRanks()
        self.last_files: set[str] = set()
        """The files that `ckpt_path="last"` has found. A new run resumes from the newest."""
        self.has_begun = False
        self._files: CheckpointIO = TorchCheckpointIO()
        self._sharded: ShardedState | None = None
        self._is_fitting = self._has_resumed = False
        self._checkpointer: ResumingCheckpointer | None = None
        self._preemption: Preemption | None = None
        self._handlers: dict[int, Any] = {}
        self._last: Handle | None = None
        _runs[policy.run] = self

    def path(self, checkpoint: Name) -> str:
        return f"{_SCHEME}{self.policy.run}/{checkpoint}"

    def attach(self, trainer: Trainer) -> None:
        """Installs this object in the trainer."""
        _runs[self.policy.run] = self
        self.ranks = TrainerRanks(trainer.global_rank, trainer.world_size, trainer.strategy.root_device)
        earlier = trainer.strategy.checkpoint_io
        self._files = earlier._files if isinstance(earlier, TieredCheckpointIO) else earlier
        trainer.strategy.checkpoint_io = self
        connector = _Connector(trainer)
        vars(connector).update(vars(trainer._checkpoint_connector), tiers=self)
        trainer._checkpoint_connector = connector
        self._sharded = ShardedState(trainer) if isinstance(trainer.strategy, STRATEGIES) else None
        if self._sharded:
            self._sharded.route_paths(_is_tiered, self)

    def open(self) -> None:
        """Prepares one fit. Every rank listens for the signal; unless it has shards, only rank 0 saves."""
        self._is_fitting, self._has_resumed = True, False
        if self._sharded:
            self._checkpointer = ResumingCheckpointer(self.policy, on_event=self._on_event)
        else:
            self.ranks.from_first(self._open_checkpointer)
        if not self._checkpointer:
            self._preemption = Preemption(self.policy.save, Listener())
        numbers = (signal.Signals[name] for name in self.policy.save.on_signal)
        self._handlers = {number: signal.getsignal(number) for number in numbers}

    def begin(self, step: int) -> None:
        """Prepares to train from `step`. Raises if the fit has not resumed and the run is past that step."""
        # Lightning has installed its own handler, which would end the job before it could save.
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        if not self._has_resumed:
            self.ranks.from_first(partial(self._refuse_to_start_over, step))
        self.has_begun = True

    def poll(self, trainer: Trainer) -> list[bool]:
        """Returns whether the policy asks for a save, and whether to stop after it.

        All ranks get the same answer.
        """
        checkpointer = self._checkpointer
        is_timed = "every" in self.policy.save.model_fields_set
        is_due = checkpointer is not None and checkpointer.due(trainer.global_step) and is_timed
        if not (is_timed or self._handlers):
            return [False, False]
        is_signalled = self._preemption is not None and self._preemption.since is not None
        is_due, must_stop = self.ranks.on_any(is_due, checkpointer.stopping if checkpointer else is_signalled)
        if must_stop and checkpointer and not checkpointer.stopping:  # `close` must apply `grace`.
            signal.raise_signal(next(iter(self._handlers)))
            checkpointer.due(trainer.global_step)
        return [is_due, must_stop]

    def close(self, error: BaseException | None = None) -> None:
        checkpointer, preemption = self._checkpointer, self._preemption
        self._checkpointer = self._preemption = self._last = self._sharded = None
        self._is_fitting, self.has_begun, self._handlers = False, False, {}
        if preemption:
            preemption.close()
        if checkpointer:
            checkpointer.__exit__(None, error, None)

    def saving(self) -> AbstractContextManager[None]:
        """The context in which the trainer must build a checkpoint for the tiers."""
        return self._sharded.without_gathering() if self._sharded else nullcontext()

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if not _is_tiered(path):
            return self._files.save_checkpoint(checkpoint, path, storage_options=storage_options)
        if not (self._checkpointer and storage_options):
            raise UsageError(f"to save {path}, call TieredCheckpoint.save(trainer) during fit")
        module = storage_options["module"]
        state = to_state(checkpoint, storage_options["resume"] | {NAMES: parameter_names(module)})
        state = self._sharded.to_save(state) if self._sharded else state
        state = AnnotatedState(state, modules={"model": module})
        options = {key: storage_options[key] for key in ("metrics", "pin", "tags")}
        self._last = self._checkpointer.save(checkpoint["global_step"], state, **options)
        return None

    def load_checkpoint(
        self, path: Any, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        if not _is_tiered(path):
            options = {} if map_location is None else {"map_location": map_location}
            return self._files.load_checkpoint(path, weights_only=weights_only, **options)
        run, name = _parse(path)
        if not (self._is_fitting and run == self.policy.run):
            return self._load_outside_resume(self if run == self.policy.run else _io_of(run), name)
        if self._sharded:
            assert self._checkpointer
            state = self._restore_shards(self._checkpointer, name)
        else:
            state = self.ranks.from_first(partial(self._restore, name))
        if state is None:
            raise _NewRun(f'the run "{run}" has no checkpoint yet')
        checkpoint, self._has_resumed = to_checkpoint(state), True
        if resume := state["resume"]:  # An import has none.
            checkpoint["loops"]["fit_loop"][POSITIONS] = resume["ranks"]
            checkpoint[NAMES] = resume.get(NAMES, [])
        return checkpoint

    def remove_checkpoint(self, path: Any) -> None:
        """Removes an ordinary file. On the tiers it does nothing: only the policy's keep rules delete."""
        if not _is_tiered(path):
            self._files.remove_checkpoint(path)

    def teardown(self) -> None:
        self._files.teardown()

    def read(self, name: Name) -> dict[str, Any]:
        """Loads a checkpoint outside a resume, after the last save has been committed."""
        if self._last:
            self._last.committed()
        return load_checkpoint(self.policy, self._resolve(name))

    def newest_file(self) -> str | None:
        return self.ranks.from_first(
            lambda: max(self.last_files, key=lambda file: get_filesystem(file).modified(file), default=None)
        )

    def _resolve(self, name: Name) -> Name:
        if name != BEST:
            return name
        return _best_in(read_tree(self.policy, LATEST, "resume.best").value, self.policy)

    def _load_outside_resume(self, owner: "TieredCheckpointIO", name: Name) -> dict[str, Any]:
        """Loads a checkpoint for an evaluation, or one of another run. `owner` has that run's policy."""
        if not self._sharded:
            return self.ranks.from_first(partial(owner.read, name))
        with ResumingCheckpointer(owner.policy) as checkpointer:
            state = self._restore_shards(checkpointer, name)
        if state is None:
            raise NotFound(f'the run "{owner.policy.run}" has no checkpoint yet')
        return to_checkpoint(state)

    def _restore_shards(self, checkpointer: ResumingCheckpointer, name: Name) -> dict[str, Any] | None:
        """Fills the model and the optimizers on every rank, and returns the rest of the state."""
        assert self._sharded
        if name == BEST:
            latest = self._sharded.on_first_rank("resume")
            if not checkpointer.restore(latest):
                return None
            name = self.ranks.from_first(partial(_best_in, latest, checkpointer.policy))
        restored, rest = self._sharded.restore(checkpointer, name)
        self._announce(restored)
        return self.ranks.from_first(lambda: rest) if restored else None

    def _open_checkpointer(self) -> None:
        self._checkpointer = ResumingCheckpointer(self.policy, distributed=False, on_event=self._on_event)

    def _restore(self, name: Name) -> dict[str, Any] | None:
        assert self._checkpointer
        template = HostState(dict.fromkeys(KEYS))
        with self._checkpointer.resume(template, self._resolve(name)) as folder:
            restored = self._checkpointer.restored
            state = imported.resumed_state(folder, restored.step) if restored and folder else dict(template)
        if restored and state["resume"].get(IS_SHARDED):
            state |= read_tree(self.policy, restored.id, OPTIMIZERS).value
        template.clear()  # The Checkpointer keeps the template, which would keep the tensors alive.
        self._announce(restored)
        return state if restored else None

    def _announce(self, restored: Restored | None) -> None:
        if restored and self._is_fitting:
            rank_zero_info(f'tierctl: resuming step {restored.step} from tier "{restored.tier}"')

    def _refuse_to_start_over(self, step: int) -> None:
        latest = Lineage(Run(self.policy, training=True).list_tiers(LISTING_TIMEOUT)).latest
        if latest and latest.step > step:
            raise Refused(
                f'the run "{self.policy.run}" is already at step {latest.step}, and this fit starts at step '
                f'{step}. To resume, pass ckpt_path="last". To go back, pass "{self.path("STEP")}". '
                'To start over, give the policy another "run"'
            )


class _Connector(_CheckpointConnector):
    """Falls back to a file, or to a fresh start, when the run turns out to be new.

    Lightning chooses a path before its ranks are connected, and then expects a checkpoint there.
    """

    tiers: TieredCheckpointIO

    def resume_start(self, checkpoint_path: Any = None, weights_only: bool | None = None) -> None:
        try:
            super().resume_start(checkpoint_path, weights_only)
        except _NewRun as new_run:
            file = self.tiers.newest_file()
            rank_zero_info(f"tierctl: {new_run}, so it starts from {file or 'the beginning'}")
            super().resume_start(file, weights_only)
        finally:
            self.tiers.last_files = set()

    def restore_optimizers(self) -> None:
        if NAMES in self._loaded_checkpoint:
            match_by_name(self._loaded_checkpoint, self.trainer.lightning_module)
        super().restore_optimizers()


class _FileSystem(fsspec.AbstractFileSystem):  # type: ignore[misc]
    """Serves `ckpt_path="last"` and `load_from_checkpoint`, which bypass the CheckpointIO."""

    protocol = "tierctl"

    def exists(self, path: str, **_: Any) -> bool:
        """Always true. Only rank 0 finds out whether the checkpoint exists, when it loads it."""
        return True

    def modified(self, path: str) -> datetime:
        """Returns the latest possible time, so that Lightning prefers the tiers to any last.ckpt."""
        return datetime.max.replace(tzinfo=timezone.utc)

    def _open(self, path: str, mode: str = "rb", **_: Any) -> io.BytesIO:
        if mode != "rb":
            raise UsageError(f"{_SCHEME}{path} can only be read")
        run, name = _parse(path)
        file = io.BytesIO()
        torch.save(_io_of(run).read(name), file)
        file.seek(0)
        return file


def _is_tiered(path: object) -> bool:
    return str(path).startswith(_SCHEME)


def _parse(path: object) -> tuple[str, str]:
    run, _, name = str(path).removeprefix(_SCHEME).partition("/")
    if not (run and name):
        raise UsageError(f'"{path}" should be {_SCHEME}RUN/ and then "latest", a step, an id or a label')
    return run, name


def _best_in(state: dict[str, Any], policy: Policy) -> Name:
    if path := state["resume"]["best"]:
        return _parse(path)[1]
    raise NotFound(
        f'the run "{policy.run}" has no best checkpoint, since no step had the monitored score; '
        'pass ckpt_path="last"'
    )


def _io_of(run: str) -> TieredCheckpointIO:
    if run not in _runs:
        raise NotFound(
            f'this process knows no policy for the run "{run}"; first make a TieredCheckpoint with it'
        )
    return _runs[run]


fsspec.register_implementation(_FileSystem.protocol, _FileSystem, clobber=True)
