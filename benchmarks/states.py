"""Training states as plain dicts and tensors, on the GPU if there is one."""

from collections.abc import Callable
from typing import Any

import torch

State = dict[str, Any]


def device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def synchronize() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def synthetic(count: int, size: int) -> State:
    """Returns a state of `count` random tensors with `size` bytes each."""
    return {"model": {f"layer{i}.weight": torch.rand(size // 4, device=device()) for i in range(count)}}


def state_dicts(state: State) -> State:
    return {key: value if isinstance(value, dict) else value.state_dict() for key, value in state.items()}


def tensors_of(tree: Any) -> dict[str, torch.Tensor]:
    """Returns the tree's tensors by path. Tied tensors appear only once."""
    found: dict[int, tuple[str, torch.Tensor]] = {}

    def walk(path: str, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            found.setdefault(value.data_ptr(), (path, value))
        elif isinstance(value, dict):
            for key, item in value.items():
                walk(f"{path}.{key}", item)

    walk("state", tree)
    return dict(found.values())


def bare_copy(state: State) -> Callable[[], None]:
    """Returns a function that copies the state's tensors into warm buffers, pinned if there is a GPU."""
    sources = list(tensors_of(state_dicts(state)).values())
    pinned = torch.cuda.is_available()
    buffers = [torch.zeros(tensor.shape, dtype=tensor.dtype, pin_memory=pinned) for tensor in sources]

    def copy() -> None:
        for buffer, source in zip(buffers, sources, strict=True):
            buffer.copy_(source, non_blocking=True)

    return copy
