"""Makes any fsspec file system keep a driver's promises. Paths are the backend's own."""

import posixpath
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from tierctl.tiers.driver import Entry, Stream

_PIECE = 1 << 20


class Backend:
    """One connection to a file system that has folders and can rename.

    It calls nothing of fsspec's that takes a path for a pattern, as `rm`, `cat` and `copy` do, and does
    not ask `exists`, which takes any failure for a no.
    """

    writes_in_place = False
    """Whether `upload` by itself is whole or absent, and so needs no temporary name."""

    def __init__(self, fs: Any, root: str) -> None:
        self.fs = fs
        self.root = root.rstrip("/")

    @property
    def is_thread_safe(self) -> bool:
        return bool(self.fs.async_impl)

    @property
    def moves_whole(self) -> bool:
        from fsspec import AbstractFileSystem

        return type(self.fs).mv is not AbstractFileSystem.mv

    @property
    def anchor(self) -> str:
        """What must exist before anything below the root can count as absent."""
        return posixpath.dirname(self.root)

    def path(self, name: str) -> str:
        return f"{self.root}/{name}" if self.root or self.fs.root_marker else name

    def require_anchor(self) -> None:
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
            if offset >= self.size(path):  # To HTTP, a range past the end is an error.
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
        if self.moves_whole:
            self.fs.mv(source, target)
        else:
            self._copy_and_delete(source, target)

    def delete(self, path: str) -> None:
        self.fs.rm_file(path)

    def sync(self, folder: str) -> None:
        return

    def tidy(self, folder: str) -> bool:
        """Whether the folder is gone."""
        with suppress(FileNotFoundError):
            gone = [entry.is_folder and self.tidy(f"{folder}/{entry.name}") for entry in self.entries(folder)]
            if not all(gone):
                return False
            try:
                self.fs.rmdir(folder)
            except Exception:  # A writer came in between, or the server refuses: the folder stays.
                self.entries(folder)  # It raises if the folder or the connection is gone.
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
        from fsspec.spec import AbstractBufferedFile

        file = self.fs.open(path, "wb", **settings)
        try:
            yield file
        except BaseException:
            with suppress(Exception):
                if isinstance(file, AbstractBufferedFile):
                    file.closed = True  # Closing would publish it, and so would the garbage collector.
                    file.discard()
                else:
                    file.close()
            raise


def pieces_of(stream: Stream) -> Iterator[memoryview]:
    """Small enough that a slow link still shows signs of life."""
    for block in stream:
        for start in range(0, len(block.data), _PIECE):
            stream.alive()
            yield block.data[start : start + _PIECE]
