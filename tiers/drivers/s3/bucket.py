"""Sends requests to one bucket, and tries again with backoff where that may help."""

import random
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

from tierctl.errors import Error, TierError
from tierctl.tiers.drivers.s3.failures import Failure, explain
from tierctl.tiers.drivers.s3.options import S3Options

R = TypeVar("R")

_SHARE = 0.4
"""Of the tier's timeout, for one silence and again for the retries after it, so that both fit."""

while_completing: ContextVar[Callable[[], None]] = ContextVar("while_completing", default=lambda: None)
"""Called for each byte of the reply to a completion, which a store keeps open with blanks."""


class _Cause(Exception):
    """Stands in for botocore's exception, whose words would show in a traceback, secrets and all."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.code or failure.kind.__name__)
        self.code, self.status = failure.code, failure.status

    def __reduce__(self) -> Any:
        return Exception, self.args


def is_from_minio(reply: Any) -> bool:
    return bool(reply.get("ResponseMetadata", {}).get("HTTPHeaders", {}).get("server") == "MinIO")


def code_of(error: TierError) -> str:
    """The store's error code, if it was the store that answered."""
    return error.__cause__.code if isinstance(error.__cause__, _Cause) else ""


def status_of(error: TierError) -> int:
    return error.__cause__.status if isinstance(error.__cause__, _Cause) else 0


class Bucket:
    """Names are relative to the tier's prefix."""

    def __init__(self, path: str, options: S3Options, timeout: Callable[[], float]) -> None:
        self._timeout = timeout
        self.path = path
        self.options = options
        self.name, _, prefix = path.removeprefix("s3://").partition("/")
        self.prefix = f"{prefix}/" if prefix else ""
        self._lock = threading.Lock()
        self._client: Any = None

    def key(self, name: str) -> str:
        return self.prefix + name

    def send(self, operation: str, **fields: Any) -> Any:
        """One attempt, for use within `retrying`."""
        with self._lock:
            client = self._client = self._client or _connect(self.options, _SHARE * self._timeout())
        return getattr(client, operation)(Bucket=self.name, **fields)

    def request(self, operation: str, name: str, **fields: Any) -> Any:
        return self.retrying(operation, name, partial(self.send, operation, **fields))

    def head(self, name: str) -> Any:
        return self.request("head_object", name, Key=self.key(name))

    def retrying(
        self,
        operation: str,
        name: str,
        attempt: Callable[[], R],
        *,
        progress: Callable[[], int] = lambda: 0,
        final: frozenset[str] = frozenset(),
    ) -> R:
        """botocore's own retries are off: they do not cover a body that breaks off.

        Attempts are counted since `progress` last reached a new height. A `final` code gets no other.
        """
        failed, furthest, deadline = 0, 0, 0.0
        while True:
            try:
                return attempt()
            except (Error, MemoryError):
                raise
            except Exception as error:
                failure = explain(error, operation, self.name)
            failed = 1 if progress() > furthest else failed + 1
            furthest = max(furthest, progress())
            deadline = time.monotonic() + _SHARE * self._timeout() if failed == 1 else deadline
            if failure.of_credentials:
                self._client = None  # A client never rereads the credentials file, which may be renewed.
            if failed >= failure.attempts or failure.code in final or time.monotonic() >= deadline:
                raise failure.at(f"{self.path}/{name}".rstrip("/")) from _Cause(failure)
            pause = random.SystemRandom().uniform(0.5, 1) * min(5, 0.05 * 2**failed)
            time.sleep(max(0, min(pause, deadline - time.monotonic())))


def _connect(options: S3Options, silence: float) -> Any:
    import boto3
    from botocore.config import Config

    config = Config(
        retries={"mode": "standard", "total_max_attempts": 1},
        connect_timeout=min(10, silence),
        read_timeout=silence,
        max_pool_connections=32,
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        s3={"payload_signing_enabled": False},
    )
    session = boto3.Session(profile_name=options.profile, region_name=options.region)
    client = session.client("s3", endpoint_url=options.endpoint_url, config=config)
    watched = partial(_send_watched, client._endpoint.http_session)
    client.meta.events.register_last("before-send.s3.CompleteMultipartUpload", watched)
    return client


def _send_watched(http: Any, request: Any, **event: object) -> Any:
    """botocore would read the reply in one piece, and a store at work would look like a dead one."""
    request.stream_output = True
    response = http.send(request)
    response.raw = _WatchedReply(response.raw)
    _ = response.content
    return response


class _WatchedReply:
    def __init__(self, raw: Any) -> None:
        self._raw = raw

    def stream(self) -> Iterator[bytes]:
        reply = bytearray()
        try:
            for byte in self._raw.stream(1):
                while_completing.get()()
                reply += byte
        finally:
            self._raw.close()
        yield bytes(reply.lstrip())  # XML allows no blanks before its declaration.
