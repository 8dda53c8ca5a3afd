"""Saves and restores the epoch, the shuffling and the position of a loader that Accelerate has prepared."""

from typing import Any
from weakref import WeakSet

import torch
from accelerate.data_loader import SeedableRandomSampler
from torch.utils.data import RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from tierctl.engine.integrations.private import require_attributes
from tierctl.errors import Unsupported
from tierctl.tiers.util.log import log

TESTED_WITH = "Accelerate 1.16"

_ATTRIBUTES = ("base_dataloader", "iteration", "end_of_dataloader", "gradient_state.dataloader_references")
_SHUFFLERS = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)

_restarted: WeakSet[Any] = WeakSet()
"""The loaders that no longer have the iterator that `prepare` started."""


class LoaderState:
    """One prepared loader. Only with `use_stateful_dataloader` does it have a position within an epoch."""

    def __init__(self, loader: Any, accelerator: Any) -> None:
        require_attributes(loader, (*_ATTRIBUTES, "use_stateful_dataloader"), TESTED_WITH)
        self._loader = loader
        self._world_size, self._is_first = accelerator.num_processes, accelerator.is_main_process

    def restart_first_iterator(self) -> None:
        """Replaces the iterator that `prepare` has started, if training has not used it yet.

        Accelerate installs the seedable sampler after it has started a stateful loader's workers. The first
        epoch would thus have an order that no resumed run could draw again.
        """
        base = self._loader.base_dataloader
        if self._has_first_iterator():
            require_attributes(base, ["_initial_iter_for_state_dict"], "torchdata 0.11")
            if base._initial_iter_for_state_dict:
                base.load_state_dict({})
                self._loader.dl_state_dict = base.state_dict()
                _restarted.add(self._loader)

    def require_repeatable_order(self) -> None:
        """Raises if the loader's position refers to an order that a resumed run cannot draw again."""
        if self._has_first_iterator() and not self._loader.end_of_dataloader:
            raise Unsupported(
                "a stateful loader with workers began its first epoch in an order that is in no state dict; "
                "call restore on this state after prepare, and before the first batch"
            )
        sampler = self._samplers()[-1]
        if not self._loader.use_stateful_dataloader or isinstance(sampler, SeedableRandomSampler):
            return
        # torchdata's sampler saves its order, but not from inside the wrapper that shards the batches.
        is_torchdatas = type(sampler).__name__ == "RandomSampler"
        if isinstance(sampler, _SHUFFLERS) or (is_torchdatas and len(self._samplers()) > 2):
            raise Unsupported(
                f"a stateful loader shuffles with a {type(sampler).__name__}, whose order in this epoch is "
                "in no state dict; use torch's DataLoader with shuffle=True and "
                "DataLoaderConfiguration(use_seedable_sampler=True), or a sampler with set_epoch"
            )

    def state_dict(self) -> dict[str, Any]:
        loader = self._loader
        is_running = any(each is loader for each in loader.gradient_state.dataloader_references)
        is_mid_epoch = is_running and not loader.end_of_dataloader
        position = loader.state_dict() if loader.use_stateful_dataloader else None
        if position and is_mid_epoch:  # On ranks that only receive batches, the flag is the last epoch's.
            position = position | {"_iterator_finished": False}
        return {
            # During an epoch's last batch, the loader has yet to count that epoch.
            "epoch": loader.iteration + (is_running and loader.end_of_dataloader),
            "is_mid_epoch": is_mid_epoch,
            "position": position,
            "world_size": self._world_size,
            "seeds": [sampler.initial_seed for sampler in self._seedable_samplers()],
            "generators": [generator.get_state() for generator in self._generators()],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        loader, base = self._loader, self._loader.base_dataloader
        if base.persistent_workers and not loader.use_stateful_dataloader and state["epoch"]:
            iter(base)  # Starting the workers later would draw from the restored generators.
        for sampler, seed in zip(self._seedable_samplers(), state["seeds"], strict=False):
            sampler.initial_seed = seed
        loader.set_epoch(state["epoch"])
        if loader.use_stateful_dataloader and state["position"] and state["world_size"] == self._world_size:
            loader.load_state_dict(state["position"])
            loader.dl_state_dict = state["position"]
            # This starts the iterator. Starting it later would draw from the restored generators.
            base.state_dict()
            _restarted.add(loader)
        elif state["is_mid_epoch"] and self._is_first:
            log.warning(
                "a loader was in the middle of epoch %d, and starts that epoch again; it continues only with "
                "use_stateful_dataloader=True and the same number of ranks",
                state["epoch"],
            )
        for generator, saved in zip(self._generators(), state["generators"], strict=False):
            generator.set_state(saved)

    def _has_first_iterator(self) -> bool:
        loader = self._loader
        is_affected = loader.use_stateful_dataloader and loader.num_workers and self._seedable_samplers()
        return bool(is_affected) and loader.iteration == 0 and loader not in _restarted

    def _samplers(self) -> list[Any]:
        """The loader's sampler, and those that it wraps. The last one yields the indices."""
        found, owner = [], self._loader.base_dataloader
        while (owner := _inner_sampler(owner)) is not None:
            found.append(owner)
        return found

    def _seedable_samplers(self) -> list[Any]:
        return [sampler for sampler in self._samplers() if isinstance(sampler, SeedableRandomSampler)]

    def _generators(self) -> list[torch.Generator]:
        """The loader's own generators. A seedable sampler seeds its generator anew for each epoch."""
        samplers = [each for each in self._samplers() if not isinstance(each, SeedableRandomSampler)]
        found = [getattr(owner, "generator", None) for owner in (self._loader, *samplers)]
        found.append(getattr(self._loader, "synchronized_generator", None))
        return [generator for generator in dict.fromkeys(found) if isinstance(generator, torch.Generator)]


def _inner_sampler(owner: Any) -> Any:
    batch_sampler = getattr(owner, "batch_sampler", None)
    return getattr(owner, "sampler", None) if batch_sampler is None else batch_sampler
