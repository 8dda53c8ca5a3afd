"""Saves and restores the position of a rank's data loaders, and of the random generators that they use."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from lightning.fabric.utilities.data import _set_sampler_epoch
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.fabric.utilities.types import _Stateful
from lightning.pytorch.loops.fetchers import _DataFetcher
from lightning.pytorch.loops.fit_loop import _FitLoop
from lightning.pytorch.utilities import rank_zero_info
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from tierctl.engine.state.flatten.flat_state import FlatState
from tierctl.engine.state.flatten.rng import RNG
from tierctl.errors import Unsupported

# No state_dict holds the order of these samplers, not even StatefulDataLoader's.
_STATELESS_SHUFFLERS = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


class LoaderState:
    """Tracks the training loaders of a fit loop, so that a restart can reproduce their batches.

    Depending on its kind, a loader draws seeds when it is created, when it is started, or at its first batch.
    This class records the random state at each of these moments, and a restart replays them.
    """

    def __init__(self, loop: _FitLoop) -> None:
        self._loop = loop
        self._moments: dict[str, dict[str, Any]] = {}
        self._is_first_start = True

    @property
    def _loaders(self) -> list[Any]:
        return _loaders_of(self._loop)

    @property
    def _fetcher(self) -> _DataFetcher:
        assert self._loop._data_fetcher
        return self._loop._data_fetcher

    def record_creation(self) -> None:
        self._moments = {"making": self._random_state()}

    def record_start(self, is_first: bool) -> None:
        """Records the random state before a loader starts. Only a first start seeds persistent workers."""
        self._moments.pop("first batch", None)
        self._moments["start"], self._is_first_start = self._random_state(), is_first

    def record_fetch(self) -> None:
        if not self._fetcher.fetched:
            self._moments["first batch"] = self._random_state()

    def state_dict(self) -> dict[str, Any]:
        """Returns the loaders' position. Its keys are stored in checkpoints, and must not change."""
        validation = self._loop.epoch_loop.val_loop
        ahead = self._prefetched()
        return {
            "moments": self._moments | {"save": self._random_state()},
            "is_first_start": self._is_first_start,
            "made_in_epoch": self._loop._last_train_dl_reload_epoch,
            "fetched": self._fetcher.fetched,
            "ahead": [item if self._is_stateful() and _can_be_saved(item) else None for item in ahead],
            "loaders": [loader.state_dict() for loader in self._loaders if isinstance(loader, _Stateful)],
            "validation_made_in_epoch": validation._last_val_dl_reload_epoch,
            "validation_workers": [_has_persistent_workers(loader) for loader in _loaders_of(validation)],
        }

    def caveats(self, is_mid_epoch: bool) -> list[str]:
        """The reasons why a restart from the current position may not be exact."""
        is_stateful = self._is_stateful()
        loaders = self._loaders
        has_workers = any(getattr(loader, "num_workers", 0) for loader in loaders)
        is_cycled = len({len(loader) for loader in loaders if _is_map_style(loader)}) > 1
        caveats = {
            "the loader's workers do not get back their random state, which matters if they use it": (
                any(map(_has_persistent_workers, loaders)) or (is_mid_epoch and is_stateful and has_workers)
            ),
            "a loader that starts over within an epoch needs a state_dict to keep its order": (
                is_mid_epoch and is_cycled and not is_stateful
            ),
            "the batch that Lightning had read ahead is not plain data, and is left out": (
                is_stateful and not _can_be_saved(self._prefetched())
            ),
        }
        return [caveat for caveat, applies in caveats.items() if applies]

    def recreate(self, saved: dict[str, Any]) -> None:
        """Creates the loaders again, with the epoch number and random state of their last creation."""
        loop, trainer = self._loop, self._loop.trainer
        progress = loop.epoch_progress.current
        epoch = trainer.current_epoch
        self._restore_random_state(saved, "making")
        progress.completed = saved["made_in_epoch"]
        loop.setup_data()
        progress.completed = epoch

        if workers := saved["validation_workers"]:
            validation = loop.epoch_loop.val_loop
            trainer.validating = True
            validation.setup_data()
            trainer.training = True
            validation._last_val_dl_reload_epoch = saved["validation_made_in_epoch"]
            for loader, had_workers in zip(_loaders_of(validation), workers, strict=False):
                if had_workers:
                    iter(loader)

    def seek(self, saved: dict[str, Any], epoch: int, is_over: bool) -> None:
        """Starts `epoch` again, and advances the loaders to the saved position in it."""
        fetcher = self._fetcher
        # After a change of world size, "moments" is empty, and the position may be past the epoch's end.
        fits = bool(saved["moments"]) or not any(map(_is_map_style, self._loaders))
        is_replayed = not (is_over or (fits and self._is_stateful()))
        for loader in self._loaders:
            _set_sampler_epoch(loader, epoch)
        if saved["is_first_start"]:
            fetcher.combined_loader.reset()
        if fits and not is_replayed and saved["loaders"]:
            with self._frozen_sampler_order(saved):
                fetcher.combined_loader._load_state_dicts(saved["loaders"])
                self._start(saved)
        else:
            self._start(saved)
        self._restore_random_state(saved, "first batch")

        ahead = [item for item in saved["ahead"] if item]
        if is_replayed:
            rank_zero_info(
                f"tierctl: reading the epoch's first {saved['fetched']} batches again; "
                "a loader with a state_dict, such as StatefulDataLoader, would avoid this"
            )
            batches = islice(iter(lambda: _DataFetcher.__next__(fetcher), None), saved["fetched"])
            ahead = list(deque(batches, maxlen=len(saved["ahead"])))
        elif is_over:
            self._apply_loaded_states()
        fetcher.fetched = saved["fetched"]
        fetcher.done |= fetcher.length is not None and fetcher.fetched >= fetcher.length
        if ahead:
            fetcher.batches = ahead  # type: ignore[attr-defined]

        self._restore_random_state(saved, "save")
        self._moments, self._is_first_start = dict(saved["moments"]), saved["is_first_start"]

    def _start(self, saved: dict[str, Any]) -> None:
        self._restore_random_state(saved, "start")
        _DataFetcher.__iter__(self._fetcher)  # The subclass's method would read a batch ahead.

    @contextmanager
    def _frozen_sampler_order(self, saved: dict[str, Any]) -> Iterator[None]:
        """Keeps Lightning's sampler wrapper for DDP from drawing a new order while a state is loaded.

        The wrapper draws one at each `iter`, and loading a state calls `iter` again.
        """
        wrapped = {s.dataset for s in self._samplers() if isinstance(s, DistributedSamplerWrapper)}
        if wrapped:
            self._start(saved)
        for dataset in wrapped:
            vars(dataset)["reset"] = lambda: None
        try:
            yield
        finally:
            for dataset in wrapped:
                del vars(dataset)["reset"]

    def _apply_loaded_states(self) -> None:
        """Fetches one batch, because a sampler may apply its loaded state only then.

        Otherwise the state would apply to the first batch of the next epoch.
        """
        started = self._fetcher.combined_loader._iterator
        assert started is not None
        for loader, iterator in zip(self._loaders, started.iterators, strict=True):
            if isinstance(loader, _Stateful) and _is_map_style(loader):
                next(iterator, None)

    def _is_stateful(self) -> bool:
        has_states = all(isinstance(loader, _Stateful) for loader in self._loaders)
        return has_states and not any(type(sampler) in _STATELESS_SHUFFLERS for sampler in self._samplers())

    def _prefetched(self) -> list[Any]:
        """The batches that Lightning has read ahead, which it does for a loader without a length."""
        return getattr(self._fetcher, "batches", [])

    def _samplers(self) -> list[Any]:
        batchers = [getattr(loader, "batch_sampler", None) for loader in self._loaders]
        return batchers + [getattr(owner, "sampler", None) for owner in self._loaders + batchers]

    def _generators(self) -> list[torch.Generator]:
        samplers = self._samplers()
        wrapped = [s.dataset._sampler for s in samplers if isinstance(s, DistributedSamplerWrapper)]  # type: ignore[attr-defined]
        found = [getattr(owner, "generator", None) for owner in self._loaders + samplers + wrapped]
        return [generator for generator in dict.fromkeys(found) if isinstance(generator, torch.Generator)]

    def _random_state(self) -> dict[str, Any]:
        return {"global": RNG().state_dict(), "loaders": [each.get_state() for each in self._generators()]}

    def _restore_random_state(self, saved: dict[str, Any], moment: str) -> None:
        """Sets the generators to the state that was recorded under the name `moment`, if any."""
        if state := saved["moments"].get(moment):
            RNG().load_state_dict(state["global"])
            for generator, generator_state in zip(self._generators(), state["loaders"], strict=False):
                generator.set_state(generator_state)


def _loaders_of(loop: Any) -> list[Any]:
    return [] if loop._combined_loader is None else list(loop._combined_loader.flattened)


def _has_persistent_workers(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and loader.persistent_workers and loader._iterator is not None


def _is_map_style(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def _can_be_saved(batches: Any) -> bool:
    try:
        FlatState({"batches": batches})
    except Unsupported:
        return False
    return True
