"""Looks at how a bucket is set up."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from tierctl.errors import Denied, TierError
from tierctl.tiers import layout
from tierctl.tiers.drivers.s3 import abandoned, lifecycle
from tierctl.tiers.drivers.s3.bucket import Bucket, code_of, is_from_minio
from tierctl.tiers.residency import region_in


def warnings(bucket: Bucket) -> Iterator[str]:
    """A setting that this user may not read, or that the store lacks, gives none."""
    yield from _try_an_upload(bucket)
    title, rules = f'bucket "{bucket.name}"', _rules(bucket)
    yield from lifecycle.harms(rules or (), bucket.prefix)

    versioning = _setting(bucket, "get_bucket_versioning")
    expires_old = lifecycle.provide(rules or (), bucket.prefix, "NoncurrentVersionExpiration")
    if versioning.get("Status") == "Enabled" and not expires_old:
        yield (
            f"{title} has versioning on, so what is deleted stays and is billed; "
            "it needs a lifecycle rule with NoncurrentVersionExpiration"
        )

    lock = _setting(bucket, "get_object_lock_configuration").get("ObjectLockConfiguration", {})
    if lock.get("ObjectLockEnabled") == "Enabled":
        yield (
            f"{title} has Object Lock on, so a pruned copy is billed until its retention ends, "
            "though no longer listed; use a bucket without it, unless that is meant"
        )

    # MinIO expires them by itself, and takes no such rule.
    aborts = lifecycle.provide(rules or (), bucket.prefix, "AbortIncompleteMultipartUpload")
    if rules is not None and not aborts and not is_from_minio(versioning):
        yield (
            f"{title} keeps the parts of an upload whose writer was killed, and bills them; "
            "add a lifecycle rule with AbortIncompleteMultipartUpload"
        )


def region(bucket: Bucket) -> str | None:
    """A user who is confined to a prefix may be allowed only the second request."""
    with suppress(Denied):
        if found := bucket.request("head_bucket", "").get("BucketRegion"):
            return str(found)
    return region_in(bucket.request("get_bucket_location", ""))


def _try_an_upload(bucket: Bucket) -> Iterator[str]:
    """Raises for a storage class that the store refuses, and stores nothing that has a minimum time."""
    name = layout.temporary_name()
    key, settings = bucket.key(name), bucket.options.for_new_object(bulk=True)
    try:
        created = bucket.request("create_multipart_upload", "", Key=key, **settings)
    except Denied as error:  # This user may be confined to the run's folder.
        yield f"large files may be refused: {error}"
        return
    try:
        abandoned.abort(bucket, key, created["UploadId"])
        list(abandoned.unfinished(bucket, name))
    except TierError as error:
        yield f"abandoned uploads cannot be aborted: {error}"


def _rules(bucket: Bucket) -> list[lifecycle.Rule] | None:
    """None where they cannot be read."""
    try:
        return list(bucket.request("get_bucket_lifecycle_configuration", "").get("Rules", ()))
    except TierError as error:
        return [] if code_of(error) == "NoSuchLifecycleConfiguration" else None


def _setting(bucket: Bucket, operation: str) -> Any:
    with suppress(TierError):
        return bucket.request(operation, "")
    return {}
