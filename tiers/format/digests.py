"""The sizes and checksums of a checkpoint's records, as a manifest lists them."""

import base64
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple, overload

from pydantic_core import core_schema

from tierctl._native import crc32c
from tierctl.errors import Unsupported
from tierctl.tiers.format.limits import MAX_PARTS, MAX_RECORD_SIZE


class Digest(NamedTuple):
    """The size and the checksum of a record."""

    size: int
    crc32c: int

    @classmethod
    def of(cls, data: bytes) -> "Digest":
        return cls(len(data), crc32c(data))


class Digests(Sequence[Digest]):
    """An immutable list of digests, in two arrays. As a field of a model, it is stored as a list of pairs.

    With an object for each digest, the manifests of a large job would take a gigabyte in each process.
    """

    def __init__(self, sizes: Iterable[int], checksums: Iterable[int]) -> None:
        self.sizes, self.checksums = array("I", sizes), array("I", checksums)

    @classmethod
    def of(cls, pairs: Any) -> "Digests":
        """Validates a list of (size, checksum) pairs. Raises ValueError, or Unsupported if it is too long."""
        if not isinstance(pairs, Digests | list | tuple):
            raise ValueError("it is not a list")
        if len(pairs) > MAX_PARTS:
            raise Unsupported(f"a checkpoint has at most {MAX_PARTS} parts, not {len(pairs)}")
        if isinstance(pairs, Digests):
            return pairs
        try:
            numbers = array("I", list(chain.from_iterable(pairs)))
            is_valid = {*map(len, pairs)} <= {2} and max(numbers[::2], default=0) <= MAX_RECORD_SIZE
        except (TypeError, OverflowError):
            is_valid = False
        if not is_valid:
            raise ValueError(f"each part needs a size of at most {MAX_RECORD_SIZE} bytes, and a checksum")
        return cls(numbers[::2], numbers[1::2])

    @classmethod
    def unpacked(cls, text: str) -> "Digests":
        numbers = array("I", base64.b64decode(text))
        return cls(numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :])

    def packed(self) -> str:
        """Returns a compact text for `unpacked`, which another rank of the same job may call."""
        return base64.b64encode(self.sizes + self.checksums).decode()

    @classmethod
    def schema(cls, *_: object) -> core_schema.CoreSchema:
        """Tells pydantic how to validate and store a field of this type."""

        def pairs(digests: Any) -> list[tuple[int, int]]:  # `model_copy` may have set a plain tuple.
            digests = cls.of(digests)
            return list(zip(digests.sizes, digests.checksums, strict=True))

        serializer = core_schema.plain_serializer_function_ser_schema(pairs)
        return core_schema.no_info_plain_validator_function(cls.of, serialization=serializer)

    def __len__(self) -> int:
        return len(self.sizes)

    def __iter__(self) -> Iterator[Digest]:
        return map(Digest, self.sizes, self.checksums)

    @overload
    def __getitem__(self, index: int) -> Digest: ...

    @overload
    def __getitem__(self, index: slice) -> "Digests": ...

    def __getitem__(self, index: int | slice) -> "Digest | Digests":
        if isinstance(index, slice):
            return Digests(self.sizes[index], self.checksums[index])
        return Digest(self.sizes[index], self.checksums[index])

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Digests):
            return (self.sizes, self.checksums) == (other.sizes, other.checksums)
        return tuple(self) == other

    def __hash__(self) -> int:
        return hash(tuple(self))

    def __repr__(self) -> str:
        return repr(tuple(self))
