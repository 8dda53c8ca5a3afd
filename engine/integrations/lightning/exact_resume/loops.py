"""Subclasses of Lightning's training loops that add safe points, from which a run resumes exactly.

A safe point is a place in the loops where no work of a batch or an epoch is pending. Lightning calls all of
its own hooks while work is still pending, such as a validation or a scheduler's step, and its restart logic
infers that work from counters. These loops save their exact position instead, and bypass that logic.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.callbacks.early_stopping import EarlyStoppingReason
from lightning.pytorch.loops.fetchers import _DataFetcher
from lightning.pytorch.loops.fit_loop import _FitLoop
from lightning.pytorch.loops.training_epoch_loop import _TrainingEpochLoop
from lightning.pytorch.loops.utilities import _is_max_limit_reached
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import Tensor

from tierctl.engine.integrations.lightning.exact_resume.data import LoaderState
from tierctl.errors import UsageError
from tierctl.tiers.util.log import log

POSITIONS = "places"
"""The key under which `FitLoop.load_state_dict` expects a list with each rank's LoopPosition as a dict."""


@dataclass
class LoopPosition:
    """The position of one rank in the training loops. The field names are stored in checkpoints."""

    epoch: int
    """The last epoch that has begun."""
    is_over: bool
    """Whether that epoch has ended, including its end hooks."""
    batches: int
    total_batches: int
    is_last_batch: bool
    is_batch_open: bool
    """Whether the work after the batch's step, mainly validation, is still to be done."""
    metrics: dict[str, Tensor]
    """The trainer's `callback_metrics`, which a plateau scheduler may read before they are logged again."""
    feed: dict[str, Any]
    """The result of `LoaderState.state_dict`."""
    doubts: list[str]
    """The reasons why a resume from this position may not be exact."""

    @property
    def has_pending_hooks(self) -> bool:
        """Whether a resume must first finish the batch or the epoch."""
        return self.is_batch_open or (self.is_last_batch and not self.is_over)


class SafePointHooks:
    """Two more hooks, which these loops call on the checkpoint callbacks that inherit them."""

    def on_validation_due(self, trainer: Trainer) -> None:
        """Called after a batch has been trained, before its validation changes anything."""

    def on_safe_point(self, trainer: Trainer, is_epoch_end: bool) -> None:
        """Called when all work of a batch is done. After an epoch's last batch, it follows the end hooks."""


class EpochLoop(_TrainingEpochLoop):
    """The loop over an epoch's batches. It can continue in the middle of an epoch."""

    is_continuing = False
    """Whether a restart has put the loop in the middle of an epoch."""
    closed_batches = 0
    """How many batches have reached their safe point."""

    @property
    def is_batch_open(self) -> bool:
        return self.closed_batches < self.batch_progress.total.processed  # type: ignore[attr-defined,no-any-return]

    @property
    def is_stop_requested(self) -> bool:
        is_early = self.trainer.should_stop and self.trainer.fit_loop._can_stop_early
        return is_early or _is_max_limit_reached(self.global_step, self.max_steps)

    def reset(self) -> None:
        if not self.is_continuing:
            super().reset()

    def on_run_start(self, data_fetcher: _DataFetcher) -> None:
        if self.is_continuing:
            self.is_continuing = False
            data_fetcher._start_profiler = self._on_before_fetch
            data_fetcher._stop_profiler = self._on_after_fetch
            if self.is_batch_open:
                self.on_advance_end(data_fetcher)
            return
        if self.trainer.current_epoch and not self.trainer.fit_loop.is_resuming:
            fit_loop_of(self.trainer).loaders.record_start(is_first=False)
        super().on_run_start(data_fetcher)

    def advance(self, data_fetcher: _DataFetcher) -> None:
        fit_loop_of(self.trainer).loaders.record_fetch()
        super().advance(data_fetcher)

    def on_advance_end(self, data_fetcher: _DataFetcher) -> None:
        if self._should_check_val_fx(data_fetcher):
            for callback in _hooked_callbacks(self.trainer):
                callback.on_validation_due(self.trainer)
        with _followed_by(self._reach_safe_point):
            super().on_advance_end(data_fetcher)

    def _reach_safe_point(self) -> None:
        self.closed_batches = self.batch_progress.total.ready
        if not (self._num_ready_batches_reached() or self.is_stop_requested):
            for callback in _hooked_callbacks(self.trainer):
                callback.on_safe_point(self.trainer, is_epoch_end=False)


class FitLoop(_FitLoop):
    """The loop over the epochs. It reports its position, and resumes from one."""

    epoch_loop: EpochLoop
    loaders: LoaderState
    resumed: LoopPosition | None = None
    """The position from the checkpoint, until training has started."""
    _is_in_epoch = False
    _is_cut_short = False
    """Whether the epoch's end hooks ran before its last batch, because training is stopping."""

    @property
    def is_finished(self) -> bool:
        """Like `done`, but prints nothing."""
        assert self.max_epochs is not None
        is_last_epoch = _is_max_limit_reached(self.trainer.current_epoch, self.max_epochs)
        return is_last_epoch or self.epoch_loop.is_stop_requested

    @property
    def last_epoch(self) -> int:
        """The last epoch that has begun. At an epoch's final safe point, `current_epoch` is the next."""
        return self.trainer.current_epoch - (not self._is_in_epoch)

    @property
    def done(self) -> bool:
        return not self.epoch_loop.is_continuing and super().done

    @property
    def skip(self) -> bool:
        """Whether to skip the fit. A resumed run is not skipped just because it is finished.

        Its `on_train_end` ran after the last save and may change the weights, so it must run again.
        """
        return (self.resumed is None or self._combined_loader is None) and super().skip

    def position(self, caveats: list[str]) -> LoopPosition:
        """The current position. `caveats` are the caller's reasons why a resume may not be exact."""
        if self.resumed:
            return self.resumed
        batches, metrics = self.epoch_loop.batch_progress, self.trainer.callback_metrics
        trained = batches.current.processed  # type: ignore[attr-defined]
        is_over = not (self._is_in_epoch or self._is_cut_short)
        is_last_batch = trained == batches.current.ready and self.epoch_loop._num_ready_batches_reached()
        loader_state = self.loaders.state_dict()
        loader_state["fetched"] -= batches.current.ready - trained
        means = [] if is_over else self._monitored_epoch_means()
        caveats = caveats + [f'"{name}" will cover only the rest of this epoch' for name in means]
        return LoopPosition(
            epoch=self.last_epoch,
            is_over=is_over,
            batches=trained,
            total_batches=batches.total.processed,  # type: ignore[attr-defined]
            is_last_batch=is_last_batch,
            is_batch_open=not is_over and trained == batches.current.ready and self.epoch_loop.is_batch_open,
            metrics={k: v.detach().cpu() for k, v in metrics.items() if isinstance(v, Tensor)},
            feed=loader_state,
            doubts=caveats + self.loaders.caveats(is_mid_epoch=not (is_over or is_last_batch)),
        )

    def load_state_dict(self, state_dict: dict[str, Any], prefix: str = "") -> None:
        super().load_state_dict(state_dict, prefix)
        self.epoch_loop.closed_batches = self.epoch_loop.batch_progress.total.ready
        if positions := state_dict.get(POSITIONS):
            self.resumed = _own_position([LoopPosition(**position) for position in positions], self.trainer)
            self._combined_loader_states_to_load = []
            self.epoch_loop.val_loop.restarting = True  # No sanity check: it would reset the metrics.

    def run(self) -> None:
        if self.resumed:
            self._set_counters(self.resumed)
            self.loaders.recreate(self.resumed.feed)
        super().run()

    def setup_data(self) -> None:
        if self.resumed and self.trainer.current_epoch > self.resumed.feed["made_in_epoch"]:
            return  # Create a later epoch's loader only after the random state is restored.
        if self._combined_loader is None or self._should_reload_train_dl:
            self.loaders.record_creation()
        super().setup_data()

    def on_run_start(self) -> None:
        super().on_run_start()
        position, self.resumed = self.resumed, None
        if position and position.total_batches:
            is_finished = self.is_finished and not position.has_pending_hooks
            is_over = position.is_over or position.is_last_batch or is_finished
            self.loaders.seek(position.feed, position.epoch, is_over)
            self.epoch_loop.is_continuing = not (position.is_over or is_finished)

    def on_advance_start(self) -> None:
        if self.epoch_loop.is_continuing:
            self._reenter_epoch()
        else:
            super().on_advance_start()
        self._is_in_epoch, self._is_cut_short = True, False

    def on_advance_end(self) -> None:
        epoch_loop = self.epoch_loop
        self._is_cut_short = epoch_loop.is_stop_requested and not epoch_loop._num_ready_batches_reached()
        with _followed_by(self._reach_safe_point):
            super().on_advance_end()

    def _reenter_epoch(self) -> None:
        """Repeats the one epoch-start hook whose effect is in no checkpoint: the accumulation schedule."""
        for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, GradientAccumulationScheduler):
                callback.on_train_epoch_start(self.trainer)

    def _reach_safe_point(self) -> None:
        self._is_in_epoch = False
        for callback in _hooked_callbacks(self.trainer):
            callback.on_safe_point(self.trainer, is_epoch_end=True)

    def _load_combined_loader_states(self) -> None:
        """Also records the random state: Lightning calls this just before `setup_data` starts the loaders."""
        super()._load_combined_loader_states()
        self.loaders.record_start(is_first=True)

    def _set_counters(self, position: LoopPosition) -> None:
        """Sets Lightning's progress counters and metrics to `position`."""
        trainer, batches = self.trainer, self.epoch_loop.batch_progress
        for loop in (self, self.epoch_loop, self.epoch_loop.val_loop):
            loop.on_iteration_done()
        self.epoch_progress.reset()
        self.epoch_progress.increment_by(position.epoch + position.is_over)
        if position.total_batches and not position.is_over:
            self.epoch_progress.increment_ready()
            self.epoch_progress.increment_started()
        batches.reset()
        batches.current.increment_by(position.batches)
        batches.total.increment_by(position.total_batches)
        batches.is_last_batch = position.is_last_batch
        self.epoch_loop.closed_batches = position.total_batches - position.is_batch_open
        trainer._logger_connector._callback_metrics.update(position.metrics)
        reasons = (callback.stopping_reason for callback in trainer.early_stopping_callbacks)
        trainer.should_stop |= any(reason != EarlyStoppingReason.NOT_STOPPED for reason in reasons)

    def _monitored_epoch_means(self) -> list[str]:
        """The epoch means that a scheduler or early stopping monitors. Lightning saves no running mean."""
        logged = (result.meta for result in self.epoch_loop._results.values())
        names = {n for meta in logged if meta.on_epoch for n in (meta.name, meta.forked_name(on_step=False))}
        users = (*self.trainer.lr_scheduler_configs, *self.trainer.early_stopping_callbacks)
        return sorted(names & {user.monitor for user in users})  # type: ignore[attr-defined]


def install(trainer: Trainer) -> None:
    """Changes the class of the trainer's loops in place, since they already have their limits and data."""
    loop = trainer.fit_loop
    if (type(loop), type(loop.epoch_loop)) not in ((_FitLoop, _TrainingEpochLoop), (FitLoop, EpochLoop)):
        raise UsageError(
            "TieredCheckpoint cannot resume a trainer whose fit_loop was replaced; "
            "call trainer.save_checkpoint inside Checkpointer.save_dir"
        )
    loop.__class__, loop.epoch_loop.__class__ = FitLoop, EpochLoop
    ours = fit_loop_of(trainer)
    ours.loaders = LoaderState(loop)
    ours.resumed = None
    ours._is_in_epoch = ours._is_cut_short = ours.epoch_loop.is_continuing = False


def fit_loop_of(trainer: Trainer) -> FitLoop:
    assert isinstance(trainer.fit_loop, FitLoop)
    return trainer.fit_loop


def _own_position(positions: list[LoopPosition], trainer: Trainer) -> LoopPosition:
    """This rank's position, or rank 0's if the world size has changed. Warns if it may not be exact."""
    caveats = {caveat for position in positions for caveat in position.doubts}
    if len(positions) == trainer.world_size:
        position = positions[trainer.global_rank]
    else:
        position = positions[0]
        position.feed["moments"] = {}
        caveats.add(f"it has the random state and the loaders of {len(positions)} ranks")
    if caveats and trainer.is_global_zero:
        log.warning("resuming step %d may not be exact: %s", trainer.global_step, "; ".join(sorted(caveats)))
    return position


def _hooked_callbacks(trainer: Trainer) -> list[SafePointHooks]:
    """The callbacks with the extra hooks. There are none while the Tuner has removed the callbacks."""
    return [callback for callback in trainer.checkpoint_callbacks if isinstance(callback, SafePointHooks)]


@contextmanager
def _followed_by(safe_point: Callable[[], None]) -> Iterator[None]:
    """Runs `safe_point` after the block, even if that ends with Lightning's SIGTERMException.

    Lightning raises it only at the end of the block's work, so a save that is due can still be made.
    """
    try:
        yield
    except SIGTERMException:
        safe_point()
        raise
    safe_point()
