"""The backend for SFTP servers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tierctl.tiers.drivers.fsspec.backend import Backend


class Sftp(Backend):
    """The backend for SFTP.

    It pipelines requests; by default paramiko waits for a reply after every 32 KiB.
    """

    def read(self, path: str, offset: int, into: memoryview) -> int:
        with self.fs.open(path, "rb") as file:
            wanted = min(len(into), file.stat().st_size - offset)
            data = b"".join(file.readv([(offset, wanted)])) if wanted > 0 else b""
        into[: len(data)] = data
        return len(data)

    @contextmanager
    def _creating(self, path: str, **settings: Any) -> Iterator[Any]:
        with super()._creating(path, **settings) as file:
            file.set_pipelined(True)
            yield file
