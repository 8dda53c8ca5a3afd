"""The S3 driver, which maps each method of `Driver` to S3 requests."""

from collections.abc import Sequence
from contextlib import suppress

from tierctl.errors import Denied, Missing, Unreachable
from tierctl.tiers.driver import Driver, Entry, Stat, Stream, Thaw
from tierctl.tiers.drivers.s3 import abandoned, download, glacier, inspection
from tierctl.tiers.drivers.s3.bucket import Bucket
from tierctl.tiers.drivers.s3.checksums import Check, Checks, is_unsupported, whole_crc32c_in
from tierctl.tiers.drivers.s3.failures import without_secrets
from tierctl.tiers.drivers.s3.options import BILLED_DAYS, S3Options
from tierctl.tiers.drivers.s3.upload import Upload
from tierctl.tiers.util.log import log

_DAY = 86_400.0


class S3Driver(Driver):
    """The driver for s3://bucket/prefix. Credentials come from the AWS variables or files."""

    options_type = S3Options
    options: S3Options
    parallelism = 6
    read_size = 48 << 20

    def __init__(self, path: str, options: S3Options) -> None:
        super().__init__(path, options)
        self.minimum_storage = BILLED_DAYS.get(options.storage_class or "", 0) * _DAY
        self._bucket = Bucket(path, options, lambda: self.timeout)
        self._checks = Checks(self._bucket)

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

    def read(self, name: str, offset: int, into: memoryview) -> int:
        return download.read(self._bucket, name, offset, into)

    def write(self, name: str, stream: Stream) -> None:
        Upload(self._bucket, self._checks, name, stream).run()

    def delete(self, name: str) -> None:
        with suppress(Missing):
            self._bucket.on_object("delete_object", name)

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
