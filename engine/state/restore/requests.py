"""Describes the read of one saved tensor, and checks that a live tensor can be its destination."""

from typing import NamedTuple

from torch import Tensor
from torch.nn.parameter import is_lazy

from tierctl.engine.state.flatten.tree import has_memory, is_dense
from tierctl.engine.state.shards.boxes import Box
from tierctl.engine.state.shards.local import is_wrapper, local_tensor
from tierctl.engine.state.shards.spec import Sharding
from tierctl.engine.state.snapshot.file_layout import StoredTensor


class ReadRequest(NamedTuple):
    """A tensor to fill with this rank's region of `stored`, or with all of it if `sharding` is None."""

    stored: StoredTensor
    tensor: Tensor
    sharding: Sharding | None
    is_live: bool = False
    """Whether the memory belongs to the live state, and not to a new tensor."""
    is_resized: bool = False
    """Whether the region is the overlap with a tensor of another shape, and so says nothing of the layout."""

    @property
    def box(self) -> Box:
        return self.sharding.box if self.sharding else Box.whole(self.stored.shape)


def overlap_request(
    stored: StoredTensor, whole: Tensor, sharding: Sharding | None, *, is_live: bool
) -> ReadRequest:
    """Returns the read of what `stored` has of this rank's region of `whole`, which has another shape."""
    held = sharding.box if sharding else Box.whole(whole.shape)
    box = held.overlap(Box.whole(stored.shape))
    region = Sharding.of_region(stored.shape, box, replicas=sharding.replicas if sharding else None)
    view = local_tensor(whole).detach().as_subclass(Tensor)[box.within(held)]
    return ReadRequest(stored, view, region, is_live, is_resized=True)


def is_ordinary(tensor: Tensor) -> bool:
    """Whether the tensor is dense and initialised, and not a subclass that manages its own memory."""
    if type(tensor) is not Tensor and (is_lazy(tensor) or is_wrapper(tensor)):
        return False
    return is_dense(tensor)


def why_unfit(stored: StoredTensor, whole: Tensor, *, is_resized: bool = False) -> str | None:
    """Says why the live tensor `whole` cannot be filled with `stored`, or returns None if it can."""
    live = local_tensor(whole)
    if not is_ordinary(live):
        if is_lazy(live):
            return "is not initialised; run the model once first"
        return "is an ordinary tensor in the checkpoint, but not here"
    if whole.shape != stored.shape and not is_resized:
        return f"has shape {list(stored.shape)} in the checkpoint and {list(whole.shape)} here"
    if live.dtype != stored.dtype:
        return f"is {stored.dtype} in the checkpoint and {live.dtype} here"
    return why_unwritable(live)


def why_unwritable(live: Tensor) -> str | None:
    if not has_memory(live):
        return "has no memory to fill; call to_empty() on a model built on the meta device"
    if not live.is_contiguous() and any(live.stride(a) == 0 and n > 1 for a, n in enumerate(live.shape)):
        return "is expanded, so its elements cannot differ; clone() it"
    return None
