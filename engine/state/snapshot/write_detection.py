"""Detects writes to the tensors of a lazy snapshot between `save` and the end of the copy."""

from typing import Any

from torch import Tensor, UntypedStorage

from tierctl.engine.state.shards.local import layers_of
from tierctl.engine.state.snapshot.copy_plan import Mask, Numbers
from tierctl.engine.state.snapshot.samples import CallOnDevices, Samples


class WriteDetector:
    """Detects writes to contiguous tensors by their addresses, version counters and sampled values."""

    def __init__(
        self, tensors: list[Tensor], addresses: Numbers, sizes: Numbers, on_host: Mask, live: dict[int, Any]
    ) -> None:
        """`live` has the live DTensors and other subclasses by address.

        A subclass and its inner tensor each have a version counter, and a state dict's tensor shares neither.
        """
        self.storages = list(map(Tensor.untyped_storage, tensors))
        """These keep the memory alive even if a tensor's `.data` is reassigned, as offloading does."""
        self._addresses = list(map(UntypedStorage.data_ptr, self.storages))
        self._versioned = list(tensors)
        self._numbers = list(range(len(tensors)))
        for number, address in enumerate(addresses.tolist() if live else ()):
            if address and (outer := live.get(address)) is not None:
                aliases = [alias for alias in layers_of(outer) if not alias.is_inference()]
                self._versioned += aliases
                self._numbers += [number] * len(aliases)
        self._versions = [tensor._version for tensor in self._versioned]
        self._samples = Samples(tensors, addresses, sizes, on_host)

    def first_change(self, call_on_devices: CallOnDevices) -> tuple[int, str] | None:
        """Returns the index of a changed tensor and what was done to it."""
        for number, (storage, address) in enumerate(zip(self.storages, self._addresses, strict=True)):
            if storage.data_ptr() != address:
                return number, "moved"
        for number, tensor, version in zip(self._numbers, self._versioned, self._versions, strict=True):
            if tensor._version != version:
                return number, "written to"
        changed = self._samples.first_changed(call_on_devices)
        return None if changed is None else (changed, "written to")
