"""Aborts unfinished uploads, whose parts are invisible and billed until then."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from tierctl.errors import Denied, TierError, Unreachable
from tierctl.tiers.drivers.s3.bucket import Bucket, code_of, is_from_minio, status_of


def abort(bucket: Bucket, key: str, upload_id: str) -> None:
    try:
        bucket.request("abort_multipart_upload", key.removeprefix(bucket.prefix), Key=key, UploadId=upload_id)
    except TierError as error:
        if code_of(error) != "NoSuchUpload":
            raise


def abort_in_folder(bucket: Bucket, folder: str) -> None:
    """Not where the user may not or the store cannot: `check` warns of that."""
    try:
        for upload in list(unfinished(bucket, f"{folder}/")):
            abort(bucket, upload["Key"], upload["UploadId"])
    except (Denied, Unreachable) as error:
        if isinstance(error, Unreachable) and status_of(error) not in (400, 405, 501):
            raise


def abort_earlier(bucket: Bucket, name: str, ours: str) -> None:
    """Those of a killed writer, or begun by a request whose reply was lost. Never fails the write.

    Asks by the whole key, for which MinIO's answer is complete.
    """
    with suppress(TierError):
        found = {u["UploadId"]: u for u in unfinished(bucket, name) if u["Key"] == bucket.key(name)}
        if not (own := found.pop(ours, None)):
            return  # Without it, there is no telling which of them came first.
        for upload in found.values():
            if upload["Initiated"] <= own["Initiated"]:
                abort(bucket, upload["Key"], upload["UploadId"])


def unfinished(bucket: Bucket, start: str) -> Iterator[Any]:
    """MinIO takes a prefix for a whole key. Asked for none, it gives all that it remembers, in any bucket."""
    prefix, paging = bucket.key(start), dict[str, str]()
    while True:
        page = bucket.request("list_multipart_uploads", start, Prefix=prefix, **paging)
        if prefix.endswith("/") and is_from_minio(page):
            prefix, paging = "", {}
            continue
        yield from (
            upload for upload in page.get("Uploads", ()) if upload["Key"].startswith(bucket.key(start))
        )
        following = {marker: page.get(f"Next{marker}", "") for marker in ("KeyMarker", "UploadIdMarker")}
        if not page.get("IsTruncated") or following == paging:
            return
        paging = following
