"""Adapts an fsspec file system to the contract of a driver. Subclasses handle particular protocols."""

import posixpath
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from tierctl.tiers.driver import Entry, Stream
from tierctl.tiers.util.log import log

_PIECE = 1 << 20


class Backend:
    """One connection to a file system that has folders and can rename. Paths are the file system's own.

    It avoids fsspec's `rm`, `cat` and `copy`, which treat a path as a pattern, and `exists`, which reports
    any failure as False. Paths and errors may contain secrets, so this class logs only an error's type.
    """

    writes_in_place = False
    """Whether `upload` is atomic by itself, and so needs no temporary name."""

    def __init__(self, fs: Any, root: str) -> None:
        self.fs = fs
        self.root = root.rstrip("/")

    @property
    def is_thread_safe(self) -> bool:
        return bool(self.fs.async_impl)

    @property
    def has_atomic_move(self) -> bool:
        """Whether `move` is atomic. fsspec's default copies the file and deletes the original."""
        from fsspec import AbstractFileSystem

        return type(self.fs).mv is not AbstractFileSystem.mv

    @property
    def anchor(self) -> str:
        """The folder or bucket that must exist. If it is missing, the tier is unreachable, not empty."""
        return posixpath.dirname(self.root)

    def path(self, name: str) -> str:
        return f"{self.root}/{name}" if self.root or self.fs.root_marker else name

    def require_anchor(self) -> None:
        """Raise FileNotFoundError if the anchor does not exist."""
        if self.anchor.strip("/"):
            self.fs.info(self.anchor)

    def entries(self, folder: str) -> list[Entry]:
        return [
            Entry(posixpath.basename(item["name"].rstrip("/")), item["type"] == "directory")
            for item in self.fs.ls(folder, detail=True)
            if item["name"].strip("/") != folder.strip("/")
        ]

    def size(self, path: str) -> int:
        return int(self.fs.info(path)["size"])

    def modified(self, path: str) -> float | None:
        try:
            return float(self.fs.modified(path).timestamp())
        except NotImplementedError:
            self.fs.info(path)
            return None

    def read(self, path: str, offset: int, into: memoryview) -> int:
        try:
            data = self.fs.cat_file(path, start=offset, end=offset + len(into))
        except (FileNotFoundError, PermissionError):
            raise
        except Exception:
            if offset >= self.size(path):  # In HTTP, a range past the end is an error.
                return 0
            raise
        if len(data) > len(into):
            raise OSError("the server cannot send a range of a file")
        into[: len(data)] = data
        return len(data)

    def make_folder(self, folder: str) -> None:
        self.fs.makedirs(folder, exist_ok=True)

    def upload(self, path: str, stream: Stream) -> None:
        with self._creating(path) as file:
            for piece in pieces_of(stream):
                file.write(bytes(piece))
            self._finish(file)

    def move(self, source: str, target: str) -> None:
        if self.has_atomic_move:
            self.fs.mv(source, target)
        else:
            self._copy_and_delete(source, target)

    def delete(self, path: str) -> None:
        self.fs.rm_file(path)

    def sync(self, folder: str) -> None:
        return

    def tidy(self, folder: str) -> bool:
        """Remove a folder that contains no files. Returns whether it is gone."""
        with suppress(FileNotFoundError):
            gone = [entry.is_folder and self.tidy(f"{folder}/{entry.name}") for entry in self.entries(folder)]
            if not all(gone):
                return False
            try:
                self.fs.rmdir(folder)
            except Exception as error:  # A writer has just added a file, or the server refuses.
                self.entries(folder)  # It raises if the folder or the connection is gone.
                log.debug("left a folder that could not be removed: %s", type(error).__name__)
                return False
        return True

    def region(self, path: str) -> str | None:
        return None

    def _finish(self, file: Any) -> None:
        file.close()

    def _copy_and_delete(self, source: str, target: str) -> None:
        self.fs.cp_file(source, target)
        self.fs.rm_file(source)

    @contextmanager
    def _creating(self, path: str, **settings: Any) -> Iterator[Any]:
        """Open a file for writing, and discard it if the block fails."""
        from fsspec.spec import AbstractBufferedFile

        file = self.fs.open(path, "wb", **settings)
        try:
            yield file
        except BaseException:
            try:
                if isinstance(file, AbstractBufferedFile):
                    file.closed = True  # Closing would publish it, and so would the garbage collector.
                    file.discard()
                else:
                    file.close()
            except Exception as error:
                log.debug("ignored an error while discarding an upload: %s", type(error).__name__)
            raise


def pieces_of(stream: Stream) -> Iterator[memoryview]:
    """Cut a stream into pieces that are small enough for a slow link to report progress in time."""
    for block in stream:
        for start in range(0, len(block.data), _PIECE):
            stream.alive()
            yield block.data[start : start + _PIECE]
