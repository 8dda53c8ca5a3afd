"""Aborts unfinished multipart uploads, whose parts are invisible but billed."""

from collections.abc import Iterator
from typing import Any

from tierctl.errors import Denied, TierError, Unreachable
from tierctl.tiers.drivers.s3.bucket import Bucket, code_of, is_from_minio, status_of
from tierctl.tiers.util.log import ignoring, log


def abort(bucket: Bucket, key: str, upload_id: str) -> None:
    try:
        bucket.request("abort_multipart_upload", key.removeprefix(bucket.prefix), Key=key, UploadId=upload_id)
    except TierError as error:
        if code_of(error) != "NoSuchUpload":
            raise


def abort_in_folder(bucket: Bucket, folder: str) -> None:
    """Abort all uploads in a folder. If that is denied or unsupported, only `tierctl check` warns of it."""
    try:
        for upload in list(unfinished(bucket, f"{folder}/")):
            abort(bucket, upload["Key"], upload["UploadId"])
    except (Denied, Unreachable) as error:
        if isinstance(error, Unreachable) and status_of(error) not in (400, 405, 501):
            raise
        log.debug("ignored an error while aborting unfinished uploads: %s", error)


def abort_earlier(bucket: Bucket, name: str, ours: str) -> None:
    """Abort the uploads of a file that began before `ours`. A failure does not fail the write.

    Such uploads come from a killed writer, or from a request whose reply was lost. They are listed by the
    full key, for which MinIO's listing is complete.
    """
    with ignoring(TierError, doing="aborting earlier uploads"):
        found = {u["UploadId"]: u for u in unfinished(bucket, name) if u["Key"] == bucket.key(name)}
        if not (own := found.pop(ours, None)):
            return  # Without this upload's start time, the earlier ones cannot be identified.
        for upload in found.values():
            if upload["Initiated"] <= own["Initiated"]:
                abort(bucket, upload["Key"], upload["UploadId"])


def unfinished(bucket: Bucket, start: str) -> Iterator[Any]:
    """Yield the unfinished uploads whose name begins with `start`.

    MinIO treats a prefix as a full key. Without a prefix, it returns all uploads that it knows in any bucket.
    """
    prefix = wanted = bucket.key(start)
    paging: dict[str, str] = {}
    while True:
        page = bucket.request("list_multipart_uploads", start, Prefix=prefix, **paging)
        if prefix.endswith("/") and is_from_minio(page):
            prefix, paging = "", {}
            continue
        yield from (upload for upload in page.get("Uploads", ()) if upload["Key"].startswith(wanted))
        following = {marker: page.get(f"Next{marker}", "") for marker in ("KeyMarker", "UploadIdMarker")}
        if not page.get("IsTruncated") or following == paging:
            return
        paging = following
