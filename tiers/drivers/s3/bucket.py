"""Sends requests to one bucket, and retries those that may succeed later."""

import random
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

from tierctl.errors import Error, TierError
from tierctl.tiers.drivers.s3.failures import Failure, explain
from tierctl.tiers.drivers.s3.options import S3Options
from tierctl.tiers.util.backoff import Backoff
from tierctl.tiers.util.log import log

R = TypeVar("R")

_BACKOFF = Backoff(0.05, 5)
_TIMEOUT_FRACTION = 0.4
"""The fraction of the tier's timeout that a request waits for a reply. Its retries get the same again."""

while_completing: ContextVar[Callable[[], None]] = ContextVar("while_completing", default=lambda: None)
"""Called for each byte of the reply to CompleteMultipartUpload, in which a store sends keep-alive spaces."""


class _Cause(Exception):
    """An error's `__cause__`, in place of botocore's exception, which could show secrets in a traceback."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.code or failure.kind.__name__)
        self.code, self.status = failure.code, failure.status

    def __reduce__(self) -> Any:
        return Exception, self.args


def is_from_minio(reply: Any) -> bool:
    return bool(reply.get("ResponseMetadata", {}).get("HTTPHeaders", {}).get("server") == "MinIO")


def code_of(error: TierError) -> str:
    """The store's error code, or "" if the store did not answer."""
    return error.__cause__.code if isinstance(error.__cause__, _Cause) else ""


def status_of(error: TierError) -> int:
    """The HTTP status, or 0 if the store did not answer."""
    return error.__cause__.status if isinstance(error.__cause__, _Cause) else 0


class Bucket:
    """A client for one bucket, which connects on first use. Names are relative to the tier's prefix."""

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
        """Send a request once. It raises botocore's errors, so call it only inside `retrying`."""
        with self._lock:
            client = self._client = self._client or _connect(
                self.options, _TIMEOUT_FRACTION * self._timeout()
            )
        return getattr(client, operation)(Bucket=self.name, **fields)

    def request(self, operation: str, name: str, *, final: Collection[str] = (), **fields: Any) -> Any:
        """Send a request, with retries. `name` is the file or folder to name in an error."""
        return self.retrying(operation, name, partial(self.send, operation, **fields), final=final)

    def on_object(self, operation: str, name: str, **fields: Any) -> Any:
        """Send a request about the object `name`, with retries."""
        return self.request(operation, name, Key=self.key(name), **fields)

    def head(self, name: str, **fields: Any) -> Any:
        return self.on_object("head_object", name, **fields)

    def retrying(
        self,
        operation: str,
        name: str,
        attempt: Callable[[], R],
        *,
        progress: Callable[[], int] = lambda: 0,
        final: Collection[str] = (),
    ) -> R:
        """Call `attempt` until it succeeds, or raise a TierError without secrets.

        The count of attempts restarts whenever `progress` reaches a new maximum. An error code in `final`
        is not retried. botocore's own retries are off, since they do not cover a truncated reply.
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
            deadline = time.monotonic() + _TIMEOUT_FRACTION * self._timeout() if failed == 1 else deadline
            if failure.is_about_credentials:
                self._client = None  # A client never rereads the credentials file, which may be renewed.
            explained = failure.at(f"{self.path}/{name}".rstrip("/"))
            if failed >= failure.attempts or failure.code in final or time.monotonic() >= deadline:
                raise explained from _Cause(failure)
            log.debug("retrying %s after attempt %d: %s", operation, failed, explained)
            pause = random.SystemRandom().uniform(0.5, 1) * _BACKOFF.delay(failed)
            time.sleep(max(0, min(pause, deadline - time.monotonic())))


def _connect(options: S3Options, read_timeout: float) -> Any:
    import boto3
    from botocore.config import Config

    config = Config(
        retries={"mode": "standard", "total_max_attempts": 1},
        connect_timeout=min(10, read_timeout),
        read_timeout=read_timeout,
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
    """Send a request and read its reply byte by byte, so that a busy store's keep-alives show progress."""
    request.stream_output = True
    response = http.send(request)
    response.raw = _WatchedReply(response.raw)
    _ = response.content
    return response


class _WatchedReply:
    """Wraps a raw HTTP reply, and calls `while_completing` for each byte that arrives."""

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
        yield bytes(reply.lstrip())  # XML allows no spaces before its declaration.
