"""Thaws a frozen file, whether its storage class, a lifecycle rule or Intelligent-Tiering froze it."""

from typing import Any

from tierctl.errors import Frozen, TierError
from tierctl.tiers.driver import Thaw
from tierctl.tiers.drivers.s3 import download
from tierctl.tiers.drivers.s3.bucket import Bucket, code_of
from tierctl.tiers.drivers.s3.options import BILLED_DAYS, FROZEN_CLASSES

_HOUR = 3600
_FLEXIBLE = {
    "expedited": Thaw(60, 300),
    "standard": Thaw(3 * _HOUR, 5 * _HOUR),
    "bulk": Thaw(5 * _HOUR, 12 * _HOUR),
}
_DEEP = {"standard": Thaw(12 * _HOUR, 12 * _HOUR), "bulk": Thaw(48 * _HOUR, 48 * _HOUR)}
_NO_CAPACITY = "GlacierExpeditedRetrievalNotAvailable"


def thaw(bucket: Bucket, name: str) -> Thaw | None:
    """One HEAD, unless it starts the thaw: a second request for one is billed, and moves its expiry."""
    head = bucket.head(name)
    state = head.get("Restore", "")
    is_under_way = 'ongoing-request="true"' in state
    if 'ongoing-request="false"' in state or not (is_under_way or _is_frozen(bucket, name, head)):
        return None
    is_deep = "DEEP_ARCHIVE" in (head.get("ArchiveStatus") or head.get("StorageClass", ""))
    times = _DEEP if is_deep else _FLEXIBLE
    speed = bucket.options.thaw_tier if bucket.options.thaw_tier in times else "standard"
    if is_under_way:
        return times[speed]
    try:
        is_pending = _start(bucket, name, head, speed)
    except TierError as error:
        if code_of(error) != _NO_CAPACITY:
            raise
        speed = "standard"
        is_pending = _start(bucket, name, head, speed)
    return times[speed] if is_pending else None


def _is_frozen(bucket: Bucket, name: str, head: Any) -> bool:
    storage_class = head.get("StorageClass", "STANDARD")
    if storage_class in BILLED_DAYS:
        return storage_class in FROZEN_CLASSES or "ArchiveStatus" in head
    try:  # Of another store's class, only a read tells.
        download.read(bucket, name, 0, memoryview(bytearray(1)))
    except Frozen:
        return True
    return False


def _start(bucket: Bucket, name: str, head: Any, speed: str) -> bool:
    """Whether there is anything to wait for."""
    wish: dict[str, Any] = {"GlacierJobParameters": {"Tier": speed.capitalize()}}
    if "ArchiveStatus" not in head:  # Intelligent-Tiering moves the object back, for no set time.
        wish["Days"] = bucket.options.thaw_days
    try:
        reply = bucket.retrying(
            "restore_object",
            name,
            lambda: bucket.send("restore_object", Key=bucket.key(name), RestoreRequest=wish),
            final=frozenset({_NO_CAPACITY}),
        )
    except TierError as error:
        if code_of(error) in ("RestoreAlreadyInProgress", "ObjectAlreadyInActiveTierError"):
            return code_of(error) == "RestoreAlreadyInProgress"
        raise
    if reply["ResponseMetadata"]["HTTPStatusCode"] == 202:
        return True
    # On AWS a 200 means that it is thawed already, but another store may answer so when it starts.
    return 'ongoing-request="true"' in bucket.head(name).get("Restore", "")
