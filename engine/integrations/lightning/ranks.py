"""Collectives for Lightning, which saves on rank 0 and loads on all ranks."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from tierctl.engine.distributed.errors import as_error, as_failure
from tierctl.engine.state.flatten.tree import is_dense, leaves

T = TypeVar("T")


@dataclass(frozen=True)
class TrainerRanks:
    """The ranks of a trainer. Every rank must call the same methods, on the training thread."""

    rank: int = 0
    size: int = 1
    device: torch.device | str = "cpu"
    """A device from which the process group can send."""

    def from_first(self, call: Callable[[], T]) -> T:
        """Runs `call` on rank 0, and returns its result or raises its error on every rank."""
        if self.size == 1:
            return call()
        if self.rank:
            return cast(T, self._receive())
        try:
            result = call()
            tensors = {id(v): v for v in leaves(result) if type(v) is Tensor and is_dense(v)}
            # Send tensors one by one, since a whole checkpoint may not fit on the device beside the model.
            placeholders = {key: torch.empty_like(tensor, device="meta") for key, tensor in tensors.items()}
            outline = deepcopy(result, dict(placeholders))
        except Exception as error:
            dist.broadcast_object_list([(as_failure(error), None, None)], 0)
            raise
        dist.broadcast_object_list([(None, outline, list(placeholders.values()))], 0)
        for tensor in tensors.values():
            dist.broadcast(tensor.detach().reshape(-1).view(torch.uint8).to(self.device), 0)
        return result

    def gather(self, value: Any) -> list[Any] | None:
        """Returns every rank's `value` on rank 0, and None elsewhere."""
        if self.size == 1:
            return [value]
        values = None if self.rank else [None] * self.size
        dist.gather_object(value, values, 0)
        return values

    def on_any(self, *flags: bool) -> list[bool]:
        """For each flag, whether any rank has set it."""
        if self.size == 1:
            return list(flags)
        votes = torch.tensor(flags, dtype=torch.int32, device=self.device)
        dist.all_reduce(votes)
        return [count > 0 for count in votes.tolist()]

    def _receive(self) -> Any:
        """The side of `from_first` that the other ranks run."""
        message: list[Any] = [None]
        dist.broadcast_object_list(message, 0)
        failure, outline, placeholders = message[0]  # One pickle, so `outline` shares the placeholders.
        if failure:
            raise as_error(failure)
        tensors = {}
        for placeholder in placeholders:
            data = torch.empty(placeholder.nbytes, dtype=torch.uint8, device=self.device)
            dist.broadcast(data, 0)
            tensor = (
                data.cpu().view(placeholder.dtype)
                if placeholder.nbytes
                else torch.empty(0, dtype=placeholder.dtype)
            )
            tensors[id(placeholder)] = tensor.view(placeholder.shape)
        return deepcopy(outline, tensors)
