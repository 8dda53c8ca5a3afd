"""Finds out which checksum a store compares with what it receives, and works it out for a part."""

import base64
import hashlib
import posixpath
import re
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from typing import Any, Literal

from tierctl.errors import Corrupt, Denied, TierError, Unreachable
from tierctl.tiers import layout
from tierctl.tiers.blocks import Block, combine
from tierctl.tiers.drivers.s3.bucket import Bucket, code_of, status_of
from tierctl.tiers.drivers.s3.failures import MISMATCH
from tierctl.tiers.drivers.s3.options import FROZEN_CLASSES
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


def md5_in(reply: Any) -> str | None:
    """The reply's ETag, spelt as a Content-MD5, if it has the form of one."""
    etag = reply.get("ETag", "").strip('"')
    return base64.b64encode(bytes.fromhex(etag)).decode() if re.fullmatch("[0-9a-fA-F]{32}", etag) else None


def whole_crc32c_in(head: Any) -> int | None:
    """The object's CRC32C, unless it has none or only a checksum of its parts' checksums."""
    text = head.get(CRC32C, "")
    if head.get("ChecksumType") == "COMPOSITE" or not re.fullmatch("[A-Za-z0-9+/]{6}==", text):
        return None
    return int.from_bytes(base64.b64decode(text), "big")


class Check(Enum):
    """What a store does about bytes that do not match their checksum."""

    REFUSES = auto()
    TELLS = auto()
    """It keeps them, but answers with their MD5 as the ETag."""
    NOTHING = auto()


class Checks:
    """What is known of one store. Only its answer to a wrong checksum counts: some echo any."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self.strays: set[str] = set()
        """The keys of the trials, which stay where a store takes one and this user may not delete it."""
        self._found: dict[Checksum, Check] = {}

    @property
    def made(self) -> Check | None:
        """None before the first write. MD5 is the last resort, and is tried out only where it is needed."""
        return self._found.get(MD5) or (Check.REFUSES if self._found.get(CRC32C) is Check.REFUSES else None)

    def choose(self, name: str, alive: Callable[[], None]) -> Checksum:
        return CRC32C if self._find(CRC32C, name, alive) is Check.REFUSES else self.fall_back(name, alive)

    def fall_back(self, name: str, alive: Callable[[], None]) -> Checksum:
        self._find(MD5, name, alive)
        return MD5

    def shows_damage(self, reply: Any, md5: str) -> bool:
        if self.made is not Check.TELLS:
            return False
        if (arrived := md5_in(reply)) is None:  # A store may give other ETags for parts, or in another class.
            self._found[MD5] = Check.NOTHING
        return arrived not in (None, md5)

    def require_for_data(self) -> None:
        """What freezes on arrival cannot be read back, so nothing but the store can check it."""
        storage_class = self._bucket.options.storage_class
        if storage_class in FROZEN_CLASSES and self.made is Check.NOTHING:
            raise Denied(
                f"{self._bucket.path}: the store checks no checksum, and data in {storage_class} cannot be "
                "read back, so no copy can be sealed there; remove storage_class, and let a lifecycle rule "
                "move the objects over 16 MiB after a day"
            )

    def _find(self, checksum: Checksum, name: str, alive: Callable[[], None]) -> Check:
        """No lock, behind which one hung call would hold up the rest: the first answer stands."""
        if checksum not in self._found:
            self._found.setdefault(checksum, self._send_wrong(checksum, name, alive))
        return self._found[checksum]

    def _send_wrong(self, checksum: Checksum, name: str, alive: Callable[[], None]) -> Check:
        """Beside `name`, where this user may write. A store that refuses keeps nothing of it."""
        bucket, body = self._bucket, b"these bytes"
        key = bucket.key(posixpath.join(posixpath.dirname(name), layout.temporary_name()))
        fields = field(checksum, _part_of(b"other bytes")) | bucket.options.for_new_object(bulk=False)

        def attempt() -> Any:
            alive()
            return bucket.send("put_object", Key=key, Body=body, **fields)

        try:
            reply = bucket.retrying("put_object", name, attempt, final=MISMATCH)
        except TierError as error:
            if code_of(error) in MISMATCH:
                return Check.REFUSES
            if is_unsupported(error):
                return Check.NOTHING
            raise
        self.strays.add(key)
        with suppress(TierError):
            bucket.request("delete_object", name, Key=key)
        return Check.TELLS if md5_in(reply) == field(MD5, _part_of(body))[MD5] else Check.NOTHING


def _part_of(data: bytes) -> Part:
    part = Part()
    part.add(Block.of(data))
    return part
