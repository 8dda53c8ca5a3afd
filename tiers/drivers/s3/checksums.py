"""Finds out which checksum a store compares with what it receives, and works it out for a part."""

import base64
import hashlib
import posixpath
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal

from tierctl.errors import Corrupt, TierError, Unreachable
from tierctl.tiers import layout
from tierctl.tiers.blocks import Block, combine
from tierctl.tiers.drivers.s3.bucket import Bucket, code_of, status_of
from tierctl.tiers.drivers.s3.failures import MISMATCH
from tierctl.tiers.drivers.s3.parts import Part

Checksum = Literal["ChecksumCRC32C", "ContentMD5"]
CRC32C: Checksum = "ChecksumCRC32C"
MD5: Checksum = "ContentMD5"


def encode(crc32c: int) -> str:
    return base64.b64encode(crc32c.to_bytes(4, "big")).decode()


def field(checksum: Checksum, part: Part) -> dict[str, str]:
    """The CRC32C is known from the snapshot. An MD5 is tied to it, by taking both of the same bytes."""
    if checksum == CRC32C:
        return {CRC32C: encode(part.crc32c)}
    md5, seen = hashlib.md5(usedforsecurity=False), []
    for piece in part.pieces():
        md5.update(piece)
        seen.append((Block.of(piece).crc32c, len(piece)))
    if combine(seen) != part.crc32c:
        raise Corrupt("a block changed in memory on its way to S3; try again")
    return {MD5: base64.b64encode(md5.digest()).decode()}


def is_unsupported(error: TierError) -> bool:
    """Whether this may be a store's answer to a header that it does not know."""
    return isinstance(error, Unreachable) and status_of(error) in (400, 501)


class Checks:
    """What is known of one store. Only its refusal of a wrong checksum counts: some echo any."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self.strays: set[str] = set()
        """The keys of the trials, which stay where a store takes one and this user may not delete it."""
        self._compares: dict[Checksum, bool] = {}

    @property
    def are_made(self) -> bool:
        """MD5 is the last resort, so it is tried out only once something depends on it."""
        return self._compares.get(MD5, self._compares.get(CRC32C, False))

    def choose(self, name: str, alive: Callable[[], None]) -> Checksum:
        return CRC32C if self._is_compared(CRC32C, name, alive) else self.fall_back(name, alive)

    def fall_back(self, name: str, alive: Callable[[], None]) -> Checksum:
        self._is_compared(MD5, name, alive)
        return MD5

    def _is_compared(self, checksum: Checksum, name: str, alive: Callable[[], None]) -> bool:
        """No lock, behind which one hung call would hold up the rest: the first answer stands."""
        if checksum not in self._compares:
            self._compares.setdefault(checksum, self._refuses_wrong(checksum, name, alive))
        return self._compares[checksum]

    def _refuses_wrong(self, checksum: Checksum, name: str, alive: Callable[[], None]) -> bool:
        """Beside `name`, where this user may write. A store that compares keeps nothing of it."""
        bucket, other = self._bucket, Part()
        key = bucket.key(posixpath.join(posixpath.dirname(name), layout.temporary_name()))
        other.add(Block.of(b"other bytes"))
        fields = field(checksum, other) | bucket.options.for_new_object(bulk=False)

        def attempt() -> Any:
            alive()
            return bucket.send("put_object", Key=key, Body=b"these bytes", **fields)

        try:
            bucket.retrying("put_object", name, attempt, final=MISMATCH)
        except TierError as error:
            if code_of(error) in MISMATCH or is_unsupported(error):
                return code_of(error) in MISMATCH
            raise
        self.strays.add(key)
        with suppress(TierError):
            bucket.request("delete_object", name, Key=key)
        return False
