"""The S3 driver, which maps each method of `Driver` to S3 requests."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from tierctl.errors import Denied, Missing, Unreachable
from tierctl.tiers.driver import Driver, Entry, Stat, Stream, Thaw
from tierctl.tiers.drivers.s3 import abandoned, download, glacier, inspection, parts
from tierctl.tiers.drivers.s3.bucket import Bucket, status_of
from tierctl.tiers.drivers.s3.checksums import Check, Checks, is_unsupported, whole_crc32c_in
from tierctl.tiers.drivers.s3.failures import without_secrets
from tierctl.tiers.drivers.s3.options import BILLED_DAYS, FROZEN_CLASSES, S3Options
from tierctl.tiers.drivers.s3.upload import Upload
from tierctl.tiers.util.log import log

_DAY = 86_400.0


class S3Driver(Driver):
    """The driver for s3://bucket/prefix. Credentials come from the AWS variables or files."""

    options_type = S3Options
    options: S3Options
    parallelism = 6
    read_size = 48 << 20
    can_scan = True
    tidy_size = parts.USUAL_PART

    def __init__(self, path: str, options: S3Options) -> None:
        super().__init__(path, options)
        self.minimum_storage = BILLED_DAYS.get(options.storage_class or "", 0) * _DAY
        self._bucket = Bucket(path, options, lambda: self.timeout)
        self._checks = Checks(self._bucket)
        self._deletes_many = True

    @property
    def checks_writes(self) -> bool:  # type: ignore[override]
        """Whether the store verifies uploads. False until the first write, which tests the store."""
        return self._checks.effective in (Check.REFUSES, Check.REPORTS)

    @property
    def checks_late(self) -> bool:  # type: ignore[override]
        return self._checks.effective is Check.REPORTS

    @classmethod
    def resolve(cls, path: str, base: str) -> str:
        pieces = [piece for piece in path[5:].split("/") if piece]
        if path[:5].lower() != "s3://" or not pieces or {".", ".."} & set(pieces):
            shown = without_secrets(path)
            raise ValueError(f'"{shown}" is not an S3 location; write it like s3://bucket/prefix')
        if "@" in pieces[0] or (":" in pieces[0] and "@" in path) or "signature=" in path.lower():
            raise ValueError("an S3 location holds no credentials; they come from the AWS variables or files")
        return "s3://" + "/".join(pieces)

    def list(self, folder: str) -> Sequence[Entry]:
        prefix = self._bucket.key(f"{folder}/" if folder else "")
        entries = []
        paging: dict[str, str] = {}
        while True:
            page = self._bucket.request("list_objects_v2", folder, Prefix=prefix, Delimiter="/", **paging)
            keys = (item["Key"] for item in page.get("Contents", ()))
            entries += [Entry(key[len(prefix) :]) for key in keys if key not in self._checks.test_keys]
            folders = (item["Prefix"] for item in page.get("CommonPrefixes", ()))
            entries += [Entry(key[len(prefix) : -1], is_folder=True) for key in folders]
            if not page.get("IsTruncated"):
                return [entry for entry in dict.fromkeys(entries) if entry.name]
            if page.get("NextContinuationToken") in (None, "", paging.get("ContinuationToken")):
                raise Unreachable(f"{self.path}/{folder}: the store gives only a listing's first page")
            paging = {"ContinuationToken": page["NextContinuationToken"]}

    def scan(self, folder: str, start: str) -> Mapping[str, Stat] | None:
        prefix = self._bucket.key(f"{folder}/")
        after = {"StartAfter": prefix + start} if start else {}
        try:
            page = self._bucket.request("list_objects_v2", folder, Prefix=prefix, **after)
        except (Denied, Unreachable) as error:  # A bucket's policy may allow only listings with a delimiter.
            if not _is_refusal(error):
                raise
            log.debug("listing folder by folder, since a recursive listing is refused: %s", error)
            return None
        if page.get("IsTruncated"):
            return None
        items = (item for item in page.get("Contents", ()) if item["Key"] > prefix + start)
        return {i["Key"][len(prefix) :]: _stat_of(i) for i in items if i["Key"] not in self._checks.test_keys}

    def read(self, name: str, offset: int, into: memoryview) -> int:
        return download.read(self._bucket, name, offset, into)

    def write(self, name: str, stream: Stream) -> None:
        Upload(self._bucket, self._checks, name, stream).run()

    def delete(self, name: str) -> None:
        with suppress(Missing):
            self._bucket.on_object("delete_object", name)

    def delete_many(self, names: Sequence[str]) -> Sequence[str]:
        deleted: set[str] = set()
        if self._deletes_many and len(names) > 1:
            objects = {"Objects": [{"Key": self._bucket.key(name)} for name in names]}
            try:
                reply = self._bucket.request("delete_objects", names[0], Delete=objects)
                deleted = {item["Key"] for item in reply.get("Deleted", ())}
            except (Denied, Unreachable) as error:  # Some stores lack the call, or the checksum that it has.
                if not _is_refusal(error):
                    raise
                log.debug("deleting objects one by one from now on: %s", error)
                self._deletes_many = False
        return [name for name in names if self._bucket.key(name) not in deleted]

    def modified(self, name: str) -> float:
        return float(self._bucket.head(name)["LastModified"].timestamp())

    def stat(self, name: str) -> Stat:
        try:
            head = self._bucket.head(name, ChecksumMode="ENABLED")
        except (Denied, Unreachable) as error:  # Under KMS, asking for the checksum needs kms:Decrypt.
            if not (isinstance(error, Denied) or is_unsupported(error)):
                raise
            log.debug("retrying head_object without the checksum: %s", error)
            head = self._bucket.head(name)
        modified = head["LastModified"].timestamp()
        return Stat(head["ContentLength"], modified, whole_crc32c_in(head), head.get("ETag"))

    def tidy(self, folder: str) -> None:
        abandoned.abort_in_folder(self._bucket, folder)

    def thaw(self, name: str) -> Thaw | None:
        return glacier.thaw(self._bucket, name)

    def region(self) -> str | None:
        return inspection.region(self._bucket)

    def inspect(self) -> Sequence[str]:
        self._checks.require_for_data()
        return [*inspection.warnings(self._bucket)]


def _is_refusal(error: Denied | Unreachable) -> bool:
    """Whether the store is up, but does not take this kind of request."""
    return isinstance(error, Denied) or status_of(error) in (400, 405, 501)


def _stat_of(item: Any) -> Stat:
    """The status of an object in a listing. Only in AWS's own classes does that show whether it is frozen."""
    storage_class = item.get("StorageClass", "STANDARD")
    is_readable = storage_class in BILLED_DAYS and storage_class not in FROZEN_CLASSES
    return Stat(
        item["Size"], item["LastModified"].timestamp(), None, item.get("ETag") if is_readable else None
    )
