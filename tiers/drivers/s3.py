"""The driver for S3 and the stores that speak its protocol."""

import base64
import io
import random
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, count
from typing import Any, TypeVar

from tierctl.errors import Denied, Frozen, Full, Missing, TierError, Unreachable
from tierctl.tiers.blocks import Block, combine
from tierctl.tiers.driver import Driver, Entry, Options, Stream
from tierctl.tiers.threads import for_each

R = TypeVar("R")

_PART = 32 << 20
_MAX_PARTS = 10_000
_IN_FLIGHT = 192 << 20
_ATTEMPTS = 8
_ATTEMPTS_IF_REFUSED = 3

_CODES: dict[str, type[TierError]] = {
    "NoSuchKey": Missing,
    "404": Missing,
    "InvalidObjectState": Frozen,
    "XMinioStorageFull": Full,
    "XMinioAdminBucketQuotaExceeded": Full,
    "QuotaExceeded": Full,
}
_TRANSIENT = {
    "RequestTimeout",
    "BadDigest",
    "XAmzContentChecksumMismatch",
    "IncompleteBody",
    "OperationAborted",
}


class S3Options(Options):
    endpoint_url: str | None = None
    region: str | None = None
    profile: str | None = None


class S3Driver(Driver):
    options_type = S3Options
    options: S3Options

    def __init__(self, path: str, options: S3Options) -> None:
        super().__init__(path, options)
        self._bucket, _, prefix = path.removeprefix("s3://").partition("/")
        self._prefix = f"{prefix}/" if prefix else ""
        self._lock = threading.Lock()
        self._client: Any = None

    @classmethod
    def resolve(cls, path: str, base: str) -> str:
        pieces = [piece for piece in path[5:].split("/") if piece]
        if path[:5].lower() != "s3://" or not pieces or {".", ".."} & set(pieces):
            raise ValueError(f'"{path}" is not an S3 location; write it like s3://bucket/prefix')
        return "s3://" + "/".join(pieces)

    def list(self, folder: str) -> Sequence[Entry]:
        prefix = f"{self._prefix}{folder}/"
        entries, paging = [], dict[str, str]()
        while True:
            page = self._request("list_objects_v2", folder, Prefix=prefix, Delimiter="/", **paging)
            entries += [Entry(item["Key"][len(prefix) :]) for item in page.get("Contents", ())]
            entries += [
                Entry(item["Prefix"][len(prefix) : -1], True) for item in page.get("CommonPrefixes", ())
            ]
            if not page.get("IsTruncated"):
                return [entry for entry in entries if entry.name]
            paging = {"ContinuationToken": page["NextContinuationToken"]}

    def read(self, name: str, offset: int, into: memoryview) -> int:
        done, version = 0, dict[str, str]()

        def read_rest() -> int:
            nonlocal done, version
            span = f"bytes={offset + done}-{offset + len(into) - 1}"
            reply = self.client.get_object(
                Bucket=self._bucket, Key=self._prefix + name, Range=span, **version
            )
            version = {"IfMatch": reply["ETag"]}
            end = done + min(reply["ContentLength"], len(into) - done)
            with reply["Body"] as body:
                while done < end:
                    if not (got := body.readinto(into[done : min(end, done + (1 << 20))])):
                        raise ConnectionError("the reply broke off")
                    done += got
            return done

        try:
            return self._retrying(name, read_rest) if len(into) else 0
        except Unreachable as error:
            if _code(error.__cause__) == "InvalidRange":
                return done
            raise

    def write(self, name: str, stream: Stream) -> None:
        part_size = max(_PART, -(-stream.size // _MAX_PARTS))
        parts = _parts(stream, part_size)
        if stream.size <= part_size:
            self._send("put_object", name, list(chain.from_iterable(parts)), stream)
        else:
            self._write_in_parts(name, parts, max(1, _IN_FLIGHT // part_size), stream)

    def delete(self, name: str) -> None:
        with suppress(Missing):
            self._request("delete_object", name, Key=self._prefix + name)

    def modified(self, name: str) -> float:
        return float(self._request("head_object", name, Key=self._prefix + name)["LastModified"].timestamp())

    def tidy(self, folder: str) -> None:
        """Abandoned parts are invisible, and billed until their upload is aborted."""
        with suppress(Denied):
            found = self._request("list_multipart_uploads", folder, Prefix=f"{self._prefix}{folder}/")
            for upload in found.get("Uploads", ()):
                self._abort(folder, {"Key": upload["Key"], "UploadId": upload["UploadId"]})

    @property
    def client(self) -> Any:
        with self._lock:
            if self._client is None:
                self._client = _connect(self.options)
            return self._client

    def _write_in_parts(
        self, name: str, parts: Iterator[Sequence[Block]], width: int, stream: Stream
    ) -> None:
        key = self._prefix + name
        kind = {"ChecksumType": "FULL_OBJECT"}
        created = self._request("create_multipart_upload", name, Key=key, ChecksumAlgorithm="CRC32C", **kind)
        upload = {"Key": key, "UploadId": created["UploadId"]}
        sent: dict[int, tuple[str, int, int]] = {}

        def send(numbered: tuple[int, Sequence[Block]]) -> None:
            number, blocks = numbered
            reply = self._send(
                "upload_part", name, blocks, stream, UploadId=upload["UploadId"], PartNumber=number
            )
            sent[number] = reply["ETag"], _checksum(blocks), sum(len(block.data) for block in blocks)

        try:
            for_each(send, zip(count(1), parts), width)
            done = sorted(sent.items())
            listed = [
                {"PartNumber": n, "ETag": tag, "ChecksumCRC32C": _encode(crc)} for n, (tag, crc, _) in done
            ]
            stream.alive()
            self._request(
                "complete_multipart_upload",
                name,
                MultipartUpload={"Parts": listed},
                ChecksumCRC32C=_encode(combine((crc, size) for _, (_, crc, size) in done)),
                MpuObjectSize=sum(size for _, (_, _, size) in done),
                **upload,
                **kind,
            )
        except BaseException:
            self._abort(name, upload)
            raise

    def _abort(self, name: str, upload: dict[str, str]) -> None:
        with suppress(TierError):
            self._request("abort_multipart_upload", name, **upload)

    def _send(self, operation: str, name: str, blocks: Sequence[Block], stream: Stream, **more: Any) -> Any:
        """The store compares what arrives with the checksum from the snapshot, so nothing is hashed here."""
        fields = {"Bucket": self._bucket, "Key": self._prefix + name, **more}
        fields |= {"ChecksumCRC32C": _encode(_checksum(blocks))}

        def attempt() -> Any:
            stream.alive()
            return getattr(self.client, operation)(Body=_Body(blocks, stream.alive), **fields)

        reply = self._retrying(name, attempt)
        # A store that knows nothing of the checksum ignores it, and does not echo it.
        self.checks_writes = reply.get("ChecksumCRC32C") == fields["ChecksumCRC32C"]
        return reply

    def _request(self, operation: str, name: str, **fields: Any) -> Any:
        return self._retrying(name, lambda: getattr(self.client, operation)(Bucket=self._bucket, **fields))

    def _retrying(self, name: str, call: Callable[[], R]) -> R:
        """botocore's own retries are off: they do not cover a body that breaks off."""
        for attempt in count(1):
            try:
                return call()
            except TierError:
                raise
            except Exception as error:
                kind, attempts = _classify(error)
                if attempt >= attempts:
                    raise kind(f"{self.path}/{name}: {error}") from error
            time.sleep(random.SystemRandom().uniform(0.5, 1) * min(5, 0.05 * 2**attempt))
        raise AssertionError("unreachable")


def _connect(options: S3Options) -> Any:
    import boto3
    from botocore.config import Config

    config = Config(
        retries={"mode": "standard", "total_max_attempts": 1},
        connect_timeout=10,
        read_timeout=45,
        max_pool_connections=32,
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        s3={"payload_signing_enabled": False},
    )
    session = boto3.Session(profile_name=options.profile, region_name=options.region)
    return session.client("s3", endpoint_url=options.endpoint_url, config=config)


def _code(error: BaseException | None) -> str:
    response = getattr(error, "response", None)
    return str(response.get("Error", {}).get("Code", "")) if isinstance(response, dict) else ""


def _classify(error: Exception) -> tuple[type[TierError], int]:
    """What the failure amounts to, and how many attempts it is worth."""
    from botocore import exceptions

    if isinstance(error, exceptions.ClientError):
        code, status = _code(error), error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
        if code in _CODES:
            return _CODES[code], 1
        if status in (401, 403):
            return Denied, 1
        passing = code in _TRANSIENT or status in (200, 429) or (status >= 500 and status != 501)
        return Unreachable, _ATTEMPTS if passing else 1
    if isinstance(error, exceptions.NoCredentialsError | exceptions.ProfileNotFound):
        return Denied, 1
    if isinstance(error, exceptions.EndpointConnectionError):
        return Unreachable, _ATTEMPTS_IF_REFUSED
    return Unreachable, 1 if isinstance(error, exceptions.ParamValidationError | ValueError) else _ATTEMPTS


def _parts(stream: Stream, part_size: int) -> Iterator[list[Block]]:
    part: list[Block] = []
    size, any_given = 0, False
    for block in stream:
        part.append(block)
        size += len(block.data)
        if size >= part_size:
            yield part
            part, size, any_given = [], 0, True
    if part or not any_given:
        yield part


def _checksum(blocks: Sequence[Block]) -> int:
    return combine((block.crc32c, len(block.data)) for block in blocks)


def _encode(checksum: int) -> str:
    return base64.b64encode(checksum.to_bytes(4, "big")).decode()


class _Body(io.RawIOBase):
    """Blocks as a file for botocore. Reads give views, so bytes go from the source to the socket."""

    def __init__(self, blocks: Sequence[Block], alive: Callable[[], None]) -> None:
        self._views = [block.data for block in blocks]
        self._size = sum(map(len, self._views))
        self._alive = alive
        self._at = 0

    def __len__(self) -> int:
        return self._size

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._at, io.SEEK_END: self._size}[whence]
        return self._at

    def read(self, size: int = -1) -> Any:
        """May give more than `size`: the HTTP client asks for a few KiB, and sends whatever it gets."""
        self._alive()
        skip = self._at
        for view in self._views:
            if skip < len(view):
                piece = view[skip : skip + (1 << 20)]
                self._at += len(piece)
                return piece
            skip -= len(view)
        return b""
