"""Thaws a frozen file, whether its storage class, a lifecycle rule or Intelligent-Tiering froze it."""

from typing import Any

from tierctl.errors import Frozen, TierError
from tierctl.tiers.driver import Thaw
from tierctl.tiers.drivers.s3 import download
from tierctl.tiers.drivers.s3.bucket import Bucket, code_of
from tierctl.tiers.drivers.s3.options import BILLED_DAYS, FROZEN_CLASSES
from tierctl.tiers.util.log import log

_HOUR = 3600
_FLEXIBLE = {
    "expedited": Thaw(60, 300),
    "standard": Thaw(3 * _HOUR, 5 * _HOUR),
    "bulk": Thaw(5 * _HOUR, 12 * _HOUR),
}
_DEEP = {"standard": Thaw(12 * _HOUR, 12 * _HOUR), "bulk": Thaw(48 * _HOUR, 48 * _HOUR)}
_NO_CAPACITY = "GlacierExpeditedRetrievalNotAvailable"


def thaw(bucket: Bucket, name: str) -> Thaw | None:
    """Implements `Driver.thaw`. It sends one HEAD, and requests a restore only if none is in progress.

    A second request for a restore would be billed, and would change when the restored object expires.
    """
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
        is_pending = _request_restore(bucket, name, head, speed)
    except TierError as error:
        if code_of(error) != _NO_CAPACITY:
            raise
        log.debug("retrying the thaw at standard speed: %s", error)
        speed = "standard"
        is_pending = _request_restore(bucket, name, head, speed)
    return times[speed] if is_pending else None


def _is_frozen(bucket: Bucket, name: str, head: Any) -> bool:
    storage_class = head.get("StorageClass", "STANDARD")
    if storage_class in BILLED_DAYS:
        return storage_class in FROZEN_CLASSES or "ArchiveStatus" in head
    try:  # For a storage class that AWS does not have, only a read shows whether it is frozen.
        download.read(bucket, name, 0, memoryview(bytearray(1)))
    except Frozen:
        return True
    return False


def _request_restore(bucket: Bucket, name: str, head: Any, speed: str) -> bool:
    """Request a restore. Returns whether there is anything to wait for."""
    request: dict[str, Any] = {"GlacierJobParameters": {"Tier": speed.capitalize()}}
    if "ArchiveStatus" not in head:  # An Intelligent-Tiering restore has no expiry, so takes no Days.
        request["Days"] = bucket.options.thaw_days
    try:
        reply = bucket.on_object("restore_object", name, RestoreRequest=request, final={_NO_CAPACITY})
    except TierError as error:
        if code_of(error) in ("RestoreAlreadyInProgress", "ObjectAlreadyInActiveTierError"):
            return code_of(error) == "RestoreAlreadyInProgress"
        raise
    if reply["ResponseMetadata"]["HTTPStatusCode"] == 202:
        return True
    # On AWS, 200 means that the object is already thawed. Another store may return 200 when a thaw starts.
    return 'ongoing-request="true"' in bucket.head(name).get("Restore", "")
