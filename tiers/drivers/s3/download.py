"""Reads one range of an object into a buffer, and resumes after a truncated reply."""

import re
from typing import Any

from tierctl.errors import Unreachable
from tierctl.tiers.drivers.s3.bucket import Bucket, code_of, status_of
from tierctl.tiers.util.log import log

_PIECE = 1 << 20
_PIECE_AFTER_BREAK = 16 << 10
"""The read size after a truncated reply. An interrupted read is lost, so small ones make more progress."""
_RESTARTS = 3


def read(bucket: Bucket, name: str, offset: int, into: memoryview) -> int:
    """Implements `Driver.read`. It starts again if the object is replaced during the read."""
    for _ in range(_RESTARTS):
        download = _Download(bucket, name, offset, into)
        try:
            return download.run()
        except Unreachable as error:
            if code_of(error) == "InvalidRange" or status_of(error) == 416:
                return download.done
            if status_of(error) != 412:
                raise
            log.debug("restarting the read of %s/%s, which has been replaced", bucket.path, name)
    raise Unreachable(f"{bucket.path}/{name} keeps being replaced while it is read; try later")


class _Download:
    """A read of one version of an object. The store answers 412 once that version has been replaced."""

    def __init__(self, bucket: Bucket, name: str, offset: int, into: memoryview) -> None:
        self.done = 0
        self._bucket = bucket
        self._name = name
        self._offset = offset
        self._into = into
        self._wanted = len(into)
        self._version: dict[str, str] = {}

    def run(self) -> int:
        while self.done < self._wanted:
            self._bucket.retrying("get_object", self._name, self._attempt, progress=lambda: self.done)
        return self.done

    def _attempt(self) -> None:
        start = self._offset + self.done
        piece = _PIECE_AFTER_BREAK if self._version else _PIECE
        span = f"bytes={start}-{self._offset + self._wanted - 1}"
        reply = self._bucket.send("get_object", Key=self._bucket.key(self._name), Range=span, **self._version)
        self._version = {"IfMatch": reply["ETag"]} if "ETag" in reply else {}
        with reply["Body"] as body:
            if content_range := re.match(r"bytes (\d+)-(\d+)/(\d+)?", reply.get("ContentRange", "")):
                first, stop = int(content_range[1]), int(content_range[2]) + 1
                if not first <= start < stop:
                    raise ConnectionError(f"the store answered {span} with {content_range[0]}")
                size = int(content_range[3]) if content_range[3] else None
            else:  # The store ignores Range, and sends the whole file.
                first, stop, size = 0, self._offset + self._wanted, reply.get("ContentLength")
            if size is not None:
                self._wanted = max(self.done, min(self._wanted, size - self._offset))
            end = min(self._wanted, stop - self._offset)
            if self.done < end and not (_skip(body, start - first) and self._fill(body, end, piece)):
                if content_range or size is not None:
                    raise ConnectionError("the reply broke off")
                self._wanted = self.done  # The end of the file: a truncated chunked reply would have raised.

    def _fill(self, body: Any, end: int, piece: int) -> bool:
        """Read the body into the buffer up to `end`. Returns whether it got that far."""
        # urllib3's `readinto` reads into a temporary, and copies that. The reply that it wraps does not.
        reply = body._fp
        while self.done < end and (
            got := reply.readinto(self._into[self.done : min(end, self.done + piece)])
        ):
            self.done += got
        if reply.isclosed() and self.done == end:
            body.release_conn()
        return self.done == end


def _skip(body: Any, count: int) -> bool:
    """Discard `count` bytes of the body. Returns whether it had that many."""
    while count and (skipped := len(body.read(min(count, _PIECE)))):
        count -= skipped
    return not count
