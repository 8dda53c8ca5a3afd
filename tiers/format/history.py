"""Packs the fields of many marks into the one compressed text that a summary stores."""

import base64
import json
import zlib
from collections.abc import Hashable, Iterable, Sequence
from itertools import chain, groupby
from typing import Any, Generic, TypeVar

from pydantic_core import from_json

from tierctl.tiers.format.limits import MAX_RECORD_SIZE
from tierctl.tiers.layout import Generation, Position

T = TypeVar("T", bound=Hashable)
Fields = dict[str, Any]


class Table(Generic[T]):
    """Stores each value once, so that long sequences that are nearly alike become a few ranges each."""

    def __init__(self, values: Iterable[T]) -> None:
        self.values = list(values)
        self._indices = {value: index for index, value in enumerate(self.values)}

    def ranges(self, sequence: Sequence[T]) -> list[tuple[int, int]]:
        """Add the values that are new, and return the start and the end of each range of the sequence."""
        for value in sequence:
            if value not in self._indices:
                self._indices[value] = len(self.values)
                self.values.append(value)
        indices = enumerate(map(self._indices.__getitem__, sequence))
        runs = (list(run) for _, run in groupby(indices, lambda pair: pair[1] - pair[0]))
        return [(run[0][1], run[-1][1] + 1) for run in runs]

    def sequence(self, ranges: Iterable[Sequence[int]]) -> tuple[T, ...]:
        return tuple(chain.from_iterable(self.values[start:end] for start, end in ranges))


class History:
    """The fields of marks by their file names. Lines and nodes are ranges of two tables."""

    def __init__(self, packed: str = "") -> None:
        content = from_json(_inflate(packed)) if packed else {"marks": {}, "positions": [], "nodes": []}
        self.marks: dict[str, Fields] = content["marks"]
        positions = Table(Position(Generation(*each), sequence) for each, sequence in content["positions"])
        self._positions, self._nodes = positions, Table[str](content["nodes"])
        self.tables: dict[str, Table[Any]] = {"line": positions, "passed": positions, "nodes": self._nodes}
        """The table of each field of a start mark that is stored as ranges."""

    def pack(self) -> str:
        content = {"marks": self.marks, "positions": self._positions.values, "nodes": self._nodes.values}
        return base64.b64encode(zlib.compress(json.dumps(content, separators=(",", ":")).encode())).decode()


def _inflate(packed: str) -> bytes:
    try:
        return zlib.decompressobj().decompress(base64.b64decode(packed), MAX_RECORD_SIZE)
    except zlib.error as error:
        raise ValueError(str(error)) from None
