"""Finds out which checksum a store verifies on upload, and computes that checksum for a part."""

import base64
import hashlib
import posixpath
import re
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, Literal

from tierctl.errors import Corrupt, Denied, TierError, Unreachable
from tierctl.tiers import layout
from tierctl.tiers.blocks import Block, combine
from tierctl.tiers.drivers.s3.bucket import Bucket, code_of, status_of
from tierctl.tiers.drivers.s3.failures import MISMATCH
from tierctl.tiers.drivers.s3.options import FROZEN_CLASSES
from tierctl.tiers.drivers.s3.parts import Part
from tierctl.tiers.util.log import ignoring

Checksum = Literal["ChecksumCRC32C", "ContentMD5"]
CRC32C: Checksum = "ChecksumCRC32C"
MD5: Checksum = "ContentMD5"


def encode(crc32c: int) -> str:
    return base64.b64encode(crc32c.to_bytes(4, "big")).decode()


def request_field(checksum: Checksum, part: Part) -> dict[str, str]:
    """The request field that carries a part's checksum.

    The CRC32C is known from the snapshot. For an MD5, the CRC32C is computed again from the same bytes,
    which proves that they have not changed in memory.
    """
    if checksum == CRC32C:
        return {CRC32C: encode(part.crc32c)}
    md5 = hashlib.md5(usedforsecurity=False)
    seen = []
    for piece in part.pieces():
        md5.update(piece)
        seen.append((Block.of(piece).crc32c, len(piece)))
    if combine(seen) != part.crc32c:
        raise Corrupt("a block changed in memory on its way to S3; try again")
    return {MD5: base64.b64encode(md5.digest()).decode()}


def is_unsupported(error: TierError) -> bool:
    """Whether the error may mean that the store does not know a header."""
    return isinstance(error, Unreachable) and status_of(error) in (400, 501)


def md5_in(reply: Any) -> str | None:
    """The reply's ETag in the encoding of Content-MD5, or None if the ETag does not look like an MD5."""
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
    REPORTS = auto()
    """The store keeps the bytes, but returns their MD5 as the ETag, so the client can detect the damage."""
    NOTHING = auto()


class Checks:
    """Tests which checksums a store verifies, and caches the results.

    The test sends a wrong checksum, since some stores echo any checksum without verifying it.
    """

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self.test_keys: set[str] = set()
        """The keys of stored test objects. Listings hide them, since deleting them may be denied."""
        self._found: dict[Checksum, Check] = {}

    @property
    def effective(self) -> Check | None:
        """How the store checks uploads. None before the first write.

        MD5 is tested only if CRC32C cannot be used.
        """
        return self._found.get(MD5) or (Check.REFUSES if self._found.get(CRC32C) is Check.REFUSES else None)

    def choose(self, name: str, alive: Callable[[], None]) -> Checksum:
        """The checksum to send with the upload of `name`."""
        return (
            CRC32C if self._test_once(CRC32C, name, alive) is Check.REFUSES else self.fall_back(name, alive)
        )

    def fall_back(self, name: str, alive: Callable[[], None]) -> Checksum:
        self._test_once(MD5, name, alive)
        return MD5

    def shows_damage(self, reply: Any, md5: str) -> bool:
        """Whether the ETag of an upload shows that the store received other bytes than were sent."""
        if self.effective is not Check.REPORTS:
            return False
        if (arrived := md5_in(reply)) is None:  # A part's or another storage class's ETag may not be an MD5.
            self._found[MD5] = Check.NOTHING
        return arrived not in (None, md5)

    def require_for_data(self) -> None:
        """Raise Denied if checkpoint data could not be verified.

        That happens if the store verifies no checksum and a frozen storage class prevents a read-back.
        """
        storage_class = self._bucket.options.storage_class
        if storage_class in FROZEN_CLASSES and self.effective is Check.NOTHING:
            raise Denied(
                f"{self._bucket.path}: the store checks no checksum, and data in {storage_class} cannot be "
                "read back, so no copy can be sealed there; remove storage_class, and let a lifecycle rule "
                "move the objects over 16 MiB after a day"
            )

    def _test_once(self, checksum: Checksum, name: str, alive: Callable[[], None]) -> Check:
        """Test a checksum, and cache the result. It takes no lock, so a hung call cannot block others."""
        if checksum not in self._found:
            self._found.setdefault(checksum, self._send_wrong_checksum(checksum, name, alive))
        return self._found[checksum]

    def _send_wrong_checksum(self, checksum: Checksum, name: str, alive: Callable[[], None]) -> Check:
        """Upload a test object with a wrong checksum, in the folder of `name`, where this user may write."""
        bucket, body = self._bucket, b"these bytes"
        key = bucket.key(posixpath.join(posixpath.dirname(name), layout.temporary_name()))
        fields = request_field(checksum, _part_of(b"other bytes")) | bucket.options.for_new_object(bulk=False)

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
        self.test_keys.add(key)
        with ignoring(TierError, doing="removing the object that tested a checksum"):
            bucket.request("delete_object", name, Key=key)
        return Check.REPORTS if md5_in(reply) == request_field(MD5, _part_of(body))[MD5] else Check.NOTHING


def _part_of(data: bytes) -> Part:
    part = Part()
    part.add(Block.of(data))
    return part
