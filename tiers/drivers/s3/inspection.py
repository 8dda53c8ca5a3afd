"""Checks a bucket's configuration for `tierctl check`, and finds its region."""

from collections.abc import Iterator
from typing import Any

from tierctl.errors import Denied, TierError
from tierctl.tiers import layout
from tierctl.tiers.drivers.s3 import abandoned, lifecycle
from tierctl.tiers.drivers.s3.bucket import Bucket, code_of, is_from_minio
from tierctl.tiers.residency import region_in
from tierctl.tiers.util.log import ignoring, log


def warnings(bucket: Bucket) -> Iterator[str]:
    """Yield warnings about the bucket.

    Settings that this user cannot read, or that the store does not support, are skipped.
    """
    yield from _try_an_upload(bucket)
    title = f'bucket "{bucket.name}"'
    rules = _rules(bucket)
    yield from lifecycle.warnings(rules or (), bucket.prefix)

    versioning = _setting(bucket, "get_bucket_versioning")
    expires_old = lifecycle.has_action(rules or (), bucket.prefix, "NoncurrentVersionExpiration")
    if versioning.get("Status") == "Enabled" and not expires_old:
        yield (
            f"{title} has versioning on, so what is deleted stays and is billed; "
            "it needs a lifecycle rule with NoncurrentVersionExpiration"
        )

    lock = _setting(bucket, "get_object_lock_configuration").get("ObjectLockConfiguration", {})
    if lock.get("ObjectLockEnabled") == "Enabled":
        yield (
            f"{title} has Object Lock on, so a pruned copy is billed until its retention ends, "
            "though no longer listed; use a bucket without it, unless that is intended"
        )

    # MinIO expires unfinished uploads by itself, and accepts no such rule.
    aborts = lifecycle.has_action(rules or (), bucket.prefix, "AbortIncompleteMultipartUpload")
    if rules is not None and not aborts and not is_from_minio(versioning):
        yield (
            f"{title} keeps the parts of an upload whose writer was killed, and bills them; "
            "add a lifecycle rule with AbortIncompleteMultipartUpload"
        )


def region(bucket: Bucket) -> str | None:
    """The bucket's region. A user who is confined to a prefix may be allowed only GetBucketLocation."""
    with ignoring(Denied, doing="asking for the bucket's region"):
        if found := bucket.request("head_bucket", "").get("BucketRegion"):
            return str(found)
    return region_in(bucket.request("get_bucket_location", ""))


def _try_an_upload(bucket: Bucket) -> Iterator[str]:
    """Start and abort an upload, which stores nothing billable. It raises if the storage class is refused."""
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
    """The bucket's lifecycle rules, or None if they cannot be read."""
    try:
        return list(bucket.request("get_bucket_lifecycle_configuration", "").get("Rules", ()))
    except TierError as error:
        log.debug("read no lifecycle rules: %s", error)
        return [] if code_of(error) == "NoSuchLifecycleConfiguration" else None


def _setting(bucket: Bucket, operation: str) -> Any:
    with ignoring(TierError, doing="reading a setting of the bucket"):
        return bucket.request(operation, "")
    return {}
