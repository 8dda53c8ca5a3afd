"""Finds tied tensors: those that view the same memory in the same way, and so are stored once."""

from functools import lru_cache

import numpy as np

from tierctl.engine.state.flatten.flat_state import FlatState
from tierctl.engine.state.flatten.tree import view_key
from tierctl.engine.state.shards.spec import distribution_key


def find_ties(flat: FlatState, addresses: bytes) -> dict[int, int]:
    """Maps the index of each tensor that is tied to earlier ones to the index of the earliest.

    `addresses` has each tensor's address as an int64. Tensors that share memory but view it differently are
    not tied, and are stored separately.
    """

    def key(index: int) -> object:
        """Returns the view and the sharding, so that a shard is never tied to a plain tensor."""
        if index in flat.regions:  # Other ranks may not see the tie.
            return index
        tensor = flat.tensors[index]
        return view_key(tensor), distribution_key(flat.wrappers.get(index, tensor))

    first_view: dict[object, int] = {}
    firsts = ((index, first_view.setdefault(key(index), index)) for index in _repeated(addresses))
    return {index: first for index, first in firsts if first != index}


@lru_cache(maxsize=1)
def _repeated(addresses: bytes) -> list[int]:
    """Returns the indices of the addresses that occur more than once.

    The result is cached, since addresses rarely change between saves.
    """
    numbers = np.frombuffer(addresses, np.int64)
    _, inverse, counts = np.unique(numbers, return_inverse=True, return_counts=True)
    return np.flatnonzero((counts[inverse] > 1) & (numbers != 0)).tolist()
