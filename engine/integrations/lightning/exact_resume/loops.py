"""Lightning's training loops, with points of rest from which they go on exactly.

Each of Lightning's hooks comes while something is left to do, such as a validation or a scheduler's step,
and its own restart guesses at that from counters. These loops save their place, and bypass that restart.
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

PLACES = "places"
"""The key under which `FitLoop.load_state_dict` takes every rank's Place, as a dict."""


@dataclass
class LoopPosition:
    """Where one rank is."""

    epoch: int
    """The last that has begun."""
    is_over: bool
    """Whether that epoch is, with its end hooks."""
    batches: int
    total_batches: int
    is_last_batch: bool
    is_batch_open: bool
    """Whether what follows the batch's step, validation above all, is yet to come."""
    metrics: dict[str, Tensor]
    """`callback_metrics`, where a plateau scheduler may look before they are logged again."""
    feed: dict[str, Any]
    doubts: list[str]

    @property
    def has_loose_ends(self) -> bool:
        return self.is_batch_open or (self.is_last_batch and not self.is_over)


class Watcher:
    """A callback with two more hooks."""

    def on_validation_due(self, trainer: Trainer) -> None:
        """A batch is trained, and its validation has not touched anything yet."""

    def on_rest(self, trainer: Trainer, is_epoch_end: bool) -> None:
        """All that belongs to a batch is done, and for an epoch's last, all that belongs to the epoch."""


class EpochLoop(_TrainingEpochLoop):
    is_continuing = False
    """Whether a restart has put it in the middle of an epoch."""
    closed_batches = 0

    @property
    def is_batch_open(self) -> bool:
        return self.closed_batches < self.batch_progress.total.processed  # type: ignore[attr-defined,no-any-return]

    @property
    def is_told_to_stop(self) -> bool:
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
            fit_loop_of(self.trainer).feed.note_start(is_first=False)
        super().on_run_start(data_fetcher)

    def advance(self, data_fetcher: _DataFetcher) -> None:
        fit_loop_of(self.trainer).feed.note_fetch()
        super().advance(data_fetcher)

    def on_advance_end(self, data_fetcher: _DataFetcher) -> None:
        if self._should_check_val_fx(data_fetcher):
            for watcher in _watchers(self.trainer):
                watcher.on_validation_due(self.trainer)
        with _followed_by(self._rest):
            super().on_advance_end(data_fetcher)

    def _rest(self) -> None:
        self.closed_batches = self.batch_progress.total.ready
        if not (self._num_ready_batches_reached() or self.is_told_to_stop):
            for watcher in _watchers(self.trainer):
                watcher.on_rest(self.trainer, is_epoch_end=False)


class FitLoop(_FitLoop):
    epoch_loop: EpochLoop
    feed: LoaderState
    resumed: LoopPosition | None = None
    """Until training has started."""
    _is_in_epoch = False
    _is_cut_short = False
    """Whether the epoch's end hooks came early, because training is to stop."""

    @property
    def is_finished(self) -> bool:
        """Unlike `done`, it prints nothing."""
        assert self.max_epochs is not None
        is_last_epoch = _is_max_limit_reached(self.trainer.current_epoch, self.max_epochs)
        return is_last_epoch or self.epoch_loop.is_told_to_stop

    @property
    def last_epoch(self) -> int:
        """The last that has begun. At rest after an epoch, `current_epoch` is already the next."""
        return self.trainer.current_epoch - (not self._is_in_epoch)

    @property
    def done(self) -> bool:
        return not self.epoch_loop.is_continuing and super().done

    @property
    def skip(self) -> bool:
        """A finished run still gets its `on_train_end`, which came after the save and may set the weights."""
        return (self.resumed is None or self._combined_loader is None) and super().skip

    def place(self, doubts: list[str]) -> LoopPosition:
        if self.resumed:
            return self.resumed
        batches, metrics = self.epoch_loop.batch_progress, self.trainer.callback_metrics
        trained = batches.current.processed  # type: ignore[attr-defined]
        is_over = not (self._is_in_epoch or self._is_cut_short)
        is_last_batch = trained == batches.current.ready and self.epoch_loop._num_ready_batches_reached()
        feed = self.feed.state_dict()
        feed["fetched"] -= batches.current.ready - trained
        if not is_over:
            doubts = doubts + [
                f'"{name}" will cover only the rest of this epoch' for name in self._monitored_epoch_means()
            ]
        return LoopPosition(
            epoch=self.last_epoch,
            is_over=is_over,
            batches=trained,
            total_batches=batches.total.processed,  # type: ignore[attr-defined]
            is_last_batch=is_last_batch,
            is_batch_open=not is_over and trained == batches.current.ready and self.epoch_loop.is_batch_open,
            metrics={k: v.detach().cpu() for k, v in metrics.items() if isinstance(v, Tensor)},
            feed=feed,
            doubts=doubts + self.feed.doubts(is_mid_epoch=not (is_over or is_last_batch)),
        )

    def load_state_dict(self, state_dict: dict[str, Any], prefix: str = "") -> None:
        super().load_state_dict(state_dict, prefix)
        self.epoch_loop.closed_batches = self.epoch_loop.batch_progress.total.ready
        if places := state_dict.get(PLACES):
            self.resumed = _own_place([LoopPosition(**place) for place in places], self.trainer)
            self._combined_loader_states_to_load = []
            self.epoch_loop.val_loop.restarting = True  # No sanity check: it would reset the metrics.

    def run(self) -> None:
        if self.resumed:
            self._set_counters(self.resumed)
            self.feed.make(self.resumed.feed)
        super().run()

    def setup_data(self) -> None:
        if self.resumed and self.trainer.current_epoch > self.resumed.feed["made_in_epoch"]:
            return  # A later epoch's loader must wait until the random state is back.
        if self._combined_loader is None or self._should_reload_train_dl:
            self.feed.note_making()
        super().setup_data()

    def on_run_start(self) -> None:
        super().on_run_start()
        place, self.resumed = self.resumed, None
        if place and place.total_batches:
            is_finished = self.is_finished and not place.has_loose_ends
            self.feed.wind(place.feed, place.epoch, place.is_over or place.is_last_batch or is_finished)
            self.epoch_loop.is_continuing = not (place.is_over or is_finished)

    def on_advance_start(self) -> None:
        if self.epoch_loop.is_continuing:
            self._reenter_epoch()
        else:
            super().on_advance_start()
        self._is_in_epoch, self._is_cut_short = True, False

    def on_advance_end(self) -> None:
        self._is_cut_short = (
            self.epoch_loop.is_told_to_stop and not self.epoch_loop._num_ready_batches_reached()
        )
        with _followed_by(self._rest):
            super().on_advance_end()

    def _reenter_epoch(self) -> None:
        """The epoch has had its start hooks, but what this one sets is in no checkpoint."""
        for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, GradientAccumulationScheduler):
                callback.on_train_epoch_start(self.trainer)

    def _rest(self) -> None:
        self._is_in_epoch = False
        for watcher in _watchers(self.trainer):
            watcher.on_rest(self.trainer, is_epoch_end=True)

    def _load_combined_loader_states(self) -> None:
        """The last thing before `setup_data` starts the loaders."""
        super()._load_combined_loader_states()
        self.feed.note_start(is_first=True)

    def _set_counters(self, place: LoopPosition) -> None:
        trainer, batches = self.trainer, self.epoch_loop.batch_progress
        for loop in (self, self.epoch_loop, self.epoch_loop.val_loop):
            loop.on_iteration_done()
        self.epoch_progress.reset()
        self.epoch_progress.increment_by(place.epoch + place.is_over)
        if place.total_batches and not place.is_over:
            self.epoch_progress.increment_ready()
            self.epoch_progress.increment_started()
        batches.reset()
        batches.current.increment_by(place.batches)
        batches.total.increment_by(place.total_batches)
        batches.is_last_batch = place.is_last_batch
        self.epoch_loop.closed_batches = place.total_batches - place.is_batch_open
        trainer._logger_connector._callback_metrics.update(place.metrics)
        reasons = (callback.stopping_reason for callback in trainer.early_stopping_callbacks)
        trainer.should_stop |= any(reason != EarlyStoppingReason.NOT_STOPPED for reason in reasons)

    def _monitored_epoch_means(self) -> list[str]:
        """Lightning saves no running mean of what `training_step` logs."""
        logged = (result.meta for result in self.epoch_loop._results.values())
        names = {n for meta in logged if meta.on_epoch for n in (meta.name, meta.forked_name(on_step=False))}
        users = (*self.trainer.lr_scheduler_configs, *self.trainer.early_stopping_callbacks)
        return sorted(names & {user.monitor for user in users})  # type: ignore[attr-defined]


def install(trainer: Trainer) -> None:
    """In place, since the trainer has already handed the loops their limits and their data."""
    loop = trainer.fit_loop
    if (type(loop), type(loop.epoch_loop)) not in ((_FitLoop, _TrainingEpochLoop), (FitLoop, EpochLoop)):
        raise UsageError(
            "TieredCheckpoint cannot resume a trainer whose fit_loop was replaced; "
            "call trainer.save_checkpoint inside Checkpointer.save_dir"
        )
    loop.__class__, loop.epoch_loop.__class__ = FitLoop, EpochLoop
    ours = fit_loop_of(trainer)
    ours.feed, ours.resumed = LoaderState(loop), None
    ours._is_in_epoch = ours._is_cut_short = ours.epoch_loop.is_continuing = False


def fit_loop_of(trainer: Trainer) -> FitLoop:
    assert isinstance(trainer.fit_loop, FitLoop)
    return trainer.fit_loop


def _own_place(places: list[LoopPosition], trainer: Trainer) -> LoopPosition:
    doubts = {doubt for place in places for doubt in place.doubts}
    if len(places) == trainer.world_size:
        place = places[trainer.global_rank]
    else:
        place = places[0]
        place.feed["moments"] = {}
        doubts.add(f"it has the random state and the loaders of {len(places)} ranks")
    if doubts and trainer.is_global_zero:
        log.warning("resuming step %d may not be exact: %s", trainer.global_step, "; ".join(sorted(doubts)))
    return place


def _watchers(trainer: Trainer) -> list[Watcher]:
    """None while the Tuner has taken the callbacks away."""
    return [callback for callback in trainer.checkpoint_callbacks if isinstance(callback, Watcher)]


@contextmanager
def _followed_by(rest: Callable[[], None]) -> Iterator[None]:
    """Lightning answers a SIGTERM as the last thing in the block, so a save that is due is still made."""
    try:
        yield
    except SIGTERMException:
        rest()
        raise
    rest()
