"""Lightning saves on rank 0 and loads on all ranks. This carries what they must tell each other."""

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
    """Every rank calls each method alike, on the thread that trains."""

    rank: int = 0
    size: int = 1
    device: torch.device | str = "cpu"
    """One that the training group can send from."""

    def from_first(self, call: Callable[[], T]) -> T:
        """Only rank 0 makes the call. All get its result, or its error."""
        if self.size == 1:
            return call()
        if self.rank:
            return cast(T, self._receive())
        try:
            result = call()
            tensors = {id(v): v for v in leaves(result) if type(v) is Tensor and is_dense(v)}
            # Tensors follow one by one, since a whole checkpoint may not fit on the device beside the model.
            blanks = {key: torch.empty_like(tensor, device="meta") for key, tensor in tensors.items()}
            outline = deepcopy(result, dict(blanks))
        except Exception as error:
            dist.broadcast_object_list([(as_failure(error), None, None)], 0)
            raise
        dist.broadcast_object_list([(None, outline, list(blanks.values()))], 0)
        for tensor in tensors.values():
            dist.broadcast(tensor.detach().reshape(-1).view(torch.uint8).to(self.device), 0)
        return result

    def gather(self, value: Any) -> list[Any] | None:
        """Rank 0 gets every rank's."""
        if self.size == 1:
            return [value]
        values = None if self.rank else [None] * self.size
        dist.gather_object(value, values, 0)
        return values

    def on_any(self, *flags: bool) -> list[bool]:
        if self.size == 1:
            return list(flags)
        votes = torch.tensor(flags, dtype=torch.int32, device=self.device)
        dist.all_reduce(votes)
        return [count > 0 for count in votes.tolist()]

    def _receive(self) -> Any:
        message: list[Any] = [None]
        dist.broadcast_object_list(message, 0)
        failure, outline, blanks = message[0]  # One pickle, so the blanks are those in the outline.
        if failure:
            raise as_error(failure)
        tensors = {}
        for blank in blanks:
            data = torch.empty(blank.nbytes, dtype=torch.uint8, device=self.device)
            dist.broadcast(data, 0)
            tensor = data.cpu().view(blank.dtype) if blank.nbytes else torch.empty(0, dtype=blank.dtype)
            tensors[id(blank)] = tensor.view(blank.shape)
        return deepcopy(outline, tensors)
