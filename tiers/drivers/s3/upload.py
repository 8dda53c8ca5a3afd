"""Uploads one file, in a single request or in parallel parts."""

import secrets
import time
from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple

from tierctl.errors import Full, Missing, TierError, Unreachable
from tierctl.tiers.blocks import combine
from tierctl.tiers.driver import Stream
from tierctl.tiers.drivers.s3 import abandoned, checksums, parts
from tierctl.tiers.drivers.s3.bucket import Bucket, code_of, while_completing
from tierctl.tiers.drivers.s3.checksums import CRC32C, MD5, Checks
from tierctl.tiers.drivers.s3.parts import Body, Part
from tierctl.tiers.util.log import ignoring, log
from tierctl.tiers.util.threads import for_each

_TOKEN = "tierctl-upload"
"""The metadata key by which a writer recognises its own object. Under KMS the ETag is not an MD5."""
_LONGEST_COMPLETION = 3600.0


class _Sent(NamedTuple):
    """A part that the store has accepted."""

    etag: str
    crc32c: int
    size: int


class Upload:
    """The upload of one file. `run` carries it out, and aborts it if it fails."""

    def __init__(self, bucket: Bucket, checks: Checks, name: str, stream: Stream) -> None:
        self._bucket = bucket
        self._checks = checks
        self._name = name
        self._key = bucket.key(name)
        self._stream = stream
        self._settings = bucket.options.for_new_object(bulk=stream.bulk)
        self._token = secrets.token_hex(16)
        self._checksum = CRC32C
        self._sent: dict[int, _Sent] = {}

    def run(self) -> None:
        size = parts.part_size(self._stream.size)
        if size > parts.LARGEST_PART:
            raise Full(f"{self._bucket.path}/{self._name}: S3 takes at most 48.8 TiB; split the file")
        self._checksum = self._checks.choose(self._name, self._stream.alive)
        remaining = parts.cut(self._stream, size)
        first_parts = [next(remaining)]
        if first_parts[0].size < size or self._stream.size <= size:
            first_parts += remaining  # Read to the end of the stream, which may still raise.
            if len(first_parts) == 1:
                if version := self._send("put_object", first_parts[0], **self._settings).get("ETag"):
                    self._stream.stored(version)
                return
        self._send_in_parts(_chain_releasing(first_parts, remaining), max(1, parts.IN_FLIGHT // size))

    def _send_in_parts(self, all_parts: Iterator[Part], width: int) -> None:
        created = self._create()
        upload_id = created["UploadId"]
        numbers = count(1)

        def send(numbered: tuple[int, Part]) -> None:
            number, part = numbered
            reply = self._send("upload_part", part, UploadId=upload_id, PartNumber=number)
            self._sent[number] = _Sent(reply["ETag"], part.crc32c, part.size)

        try:
            abandoned.abort_earlier(self._bucket, self._name, upload_id)
            # zip and enumerate would keep the previous pair alive, and with it a part's buffers.
            for_each(send, map(lambda part: (next(numbers), part), all_parts), width)  # noqa: C417
            self._complete(upload_id, whole_checksum=created.get("ChecksumType") == "FULL_OBJECT")
        except BaseException:
            self._abort(upload_id)
            raise

    def _create(self) -> Any:
        """Start a multipart upload.

        It falls back to MD5 if the store supports CRC32C only for whole objects.
        """
        fields = {"Key": self._key, "Metadata": {_TOKEN: self._token}, **self._settings}
        if self._checksum == CRC32C:
            with_crc32c = {"ChecksumAlgorithm": "CRC32C", "ChecksumType": "FULL_OBJECT"}
            try:
                created = self._bucket.request("create_multipart_upload", self._name, **fields, **with_crc32c)
                if created.get("ChecksumAlgorithm") == "CRC32C":
                    return created
                self._abort(created["UploadId"])
            except TierError as error:
                if not checksums.is_unsupported(error):
                    raise
                log.debug("retrying the upload with MD5 in place of CRC32C: %s", error)
            self._checksum = self._checks.fall_back(self._name, self._stream.alive)
        return self._bucket.request("create_multipart_upload", self._name, **fields)

    def _send(self, operation: str, part: Part, **fields: Any) -> Any:
        """Send one part or a whole object with its checksum, with retries."""
        fields |= checksums.request_field(self._checksum, part)

        def attempt() -> Any:
            self._stream.alive()
            with Body(part, self._stream.alive) as body:
                reply = self._bucket.send(operation, Key=self._key, Body=body, **fields)
            if MD5 in fields and self._checks.shows_damage(reply, fields[MD5]):
                if operation == "put_object":
                    self._bucket.on_object("delete_object", self._name)
                raise ConnectionError("the store's ETag shows that other bytes arrived than were sent")
            return reply

        self._require_check()  # Fail before storing anything that would be billed for months.
        reply = self._bucket.retrying(operation, self._name, attempt)
        self._require_check()  # The reply may have shown that the store does not verify uploads after all.
        return reply

    def _require_check(self) -> None:
        if self._stream.bulk:
            self._checks.require_for_data()

    def _complete(self, upload_id: str, *, whole_checksum: bool) -> None:
        fields = self._completion(whole_checksum) | {"Key": self._key, "UploadId": upload_id}
        deadline = time.monotonic() + _LONGEST_COMPLETION

        def alive() -> None:
            if time.monotonic() > deadline:
                raise Unreachable(f"{self._bucket.path}/{self._name}: the store never completed the upload")
            self._stream.alive()

        def attempt() -> None:
            alive()
            if "ETag" not in self._bucket.send("complete_multipart_upload", **fields):
                raise ConnectionError("the reply to the upload's completion broke off")

        previous = while_completing.set(alive)
        try:
            self._bucket.retrying("complete_multipart_upload", self._name, attempt)
        except TierError as error:
            # An earlier attempt may have succeeded, and only its reply been lost.
            if not (code_of(error) and self._is_stored()):
                raise
            log.debug("ignored an error, since the upload is complete: %s", error)
        finally:
            while_completing.reset(previous)

    def _completion(self, whole_checksum: bool) -> dict[str, Any]:
        """The fields of the request that completes the upload."""
        sent = [self._sent[number] for number in sorted(self._sent)]
        listed = [{"PartNumber": number, "ETag": part.etag} for number, part in enumerate(sent, 1)]
        fields: dict[str, Any] = {"MultipartUpload": {"Parts": listed}}
        if self._checksum == CRC32C:
            for entry, part in zip(listed, sent, strict=True):
                entry[CRC32C] = checksums.encode(part.crc32c)
            if whole_checksum:
                fields[CRC32C] = checksums.encode(combine((part.crc32c, part.size) for part in sent))
                fields |= {"ChecksumType": "FULL_OBJECT", "MpuObjectSize": sum(part.size for part in sent)}
        return fields

    def _is_stored(self) -> bool:
        """Whether the stored object is the result of this upload."""
        try:
            metadata = self._bucket.head(self._name).get("Metadata", {})
        except Missing:
            return False
        return any(name.lower() == _TOKEN and value == self._token for name, value in metadata.items())

    def _abort(self, upload_id: str) -> None:
        with ignoring(TierError, doing="aborting a failed upload"):
            abandoned.abort(self._bucket, self._key, upload_id)


def _chain_releasing(first_parts: list[Part], remaining: Iterator[Part]) -> Iterator[Part]:
    """Like `itertools.chain`, but it does not keep the first parts alive until the end."""
    while first_parts:
        yield first_parts.pop(0)
    yield from remaining
