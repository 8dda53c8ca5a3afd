"""Tables of the regions that a checkpoint's parts hold of one sharding.

Each row has the number of a part, and then the start and the size of a region. A table may have a row for
each of 100,000 ranks, so it is one flat array.
"""

import base64
import json
import zlib
from array import array
from collections.abc import Iterable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from tierctl.engine.state.shards.boxes import Box

RegionTable: TypeAlias = "array[int]"


def table_of(part: int, boxes: Iterable[Box]) -> RegionTable:
    """Returns the table of one part's regions, without the empty ones."""
    return array("q", [number for box in boxes if box.volume for number in (part, *box.start, *box.size)])


def rows_of(sharding: str, table: RegionTable) -> NDArray[np.int64]:
    return np.array(table, np.int64).reshape(-1, _width(sharding))


def without_replicas(sharding: str, table: RegionTable) -> RegionTable:
    """Keeps only the first row of each region."""
    rows = rows_of(sharding, table)
    rows = rows[np.lexsort(rows.T)]  # The part is the last key that it compares.
    is_first = np.ones(len(rows), bool)
    is_first[1:] = (rows[1:, 1:] != rows[:-1, 1:]).any(axis=1)
    rows = rows[is_first]
    return array("q", rows[np.argsort(rows[:, 0], kind="stable")].tobytes())


def packed(sharding: str, table: RegionTable) -> str:
    """Returns a text for `unpacked`. It holds the differences between rows, which mostly repeat."""
    steps = np.diff(rows_of(sharding, table), axis=0, prepend=0)
    return base64.b64encode(zlib.compress(steps.tobytes())).decode()


def unpacked(sharding: str, text: str) -> RegionTable:
    steps = np.frombuffer(zlib.decompress(base64.b64decode(text)), np.int64).reshape(-1, _width(sharding))
    return array("q", steps.cumsum(axis=0).tobytes())


def _width(sharding: str) -> int:
    """The length of a row. A sharding's key begins with the tensor's shape."""
    return 1 + 2 * len(json.loads(sharding)[0])
