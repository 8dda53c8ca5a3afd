"""Makes each kind of fsspec file system keep a driver's promises. Paths are the backend's own."""

import errno
import ftplib
import os
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timezone
from types import SimpleNamespace
from typing import Any

from tierctl.tiers.driver import Entry, Stream
from tierctl.tiers.drivers.posix import sync_folder
from tierctl.tiers.residency import region_in

_PART = 16 << 20
_MAX_PARTS = 10_000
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
            for piece in _pieces(stream):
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


class Local(Backend):
    """fsspec itself never syncs."""

    def move(self, source: str, target: str) -> None:
        os.rename(source, target)
        self.sync(os.path.dirname(target))

    def sync(self, folder: str) -> None:
        sync_folder(folder)
        while len(folder) > max(1, len(self.anchor)):  # Any of them may be new.
            sync_folder(folder := os.path.dirname(folder))

    def delete(self, path: str) -> None:
        super().delete(path)
        sync_folder(os.path.dirname(path))

    def _finish(self, file: Any) -> None:
        file.flush()
        os.fsync(file.fileno())
        file.close()


class Bucket(Backend):
    """An object store. It has no folders, and `makedirs` would create the bucket."""

    moves_whole = True

    @property
    def anchor(self) -> str:
        return self.root.lstrip("/").partition("/")[0]

    def require_anchor(self) -> None:
        with suppress(PermissionError):  # A key that is limited to a prefix may not ask about the bucket.
            super().require_anchor()

    def make_folder(self, folder: str) -> None:
        return

    def move(self, source: str, target: str) -> None:
        self._copy_and_delete(source, target)

    def tidy(self, folder: str) -> bool:
        return True


class S3(Bucket):
    """Only in s3fs is `autocommit=False` known to hold back a file of any size."""

    writes_in_place = True

    def path(self, name: str) -> str:
        if "?versionId=" in name:
            raise OSError(errno.EINVAL, 's3fs takes "?versionId=" in a name for a version; use driver s3')
        return super().path(name)

    def region(self, path: str) -> str | None:
        return region_in(self.fs.call_s3("get_bucket_location", Bucket=self.fs.split_path(path)[0]))

    def upload(self, path: str, stream: Stream) -> None:
        if stream.size <= _PART:
            data = b"".join(block.data for block in stream)
            stream.alive()
            self.fs.pipe_file(path, data)
            return
        part = max(_PART, -(-stream.size // _MAX_PARTS))
        with self._creating(path, autocommit=False, block_size=part) as file:
            self.fs.transaction.files.clear()  # It would hold on to every file that was ever opened so.
            for piece in _pieces(stream):
                file.write(piece)
            file.close()
            stream.alive()
            file.commit()


class Sftp(Backend):
    """Left to itself, paramiko waits for an answer after every 32 KiB."""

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


class Ftp(Backend):
    """Uses fsspec's connection, but not its listings, which show a failure as an empty folder."""

    def require_anchor(self) -> None:
        if self.anchor.strip("/"):
            with self._accessing(self.anchor) as ftp:
                ftp.cwd(self.anchor)

    def entries(self, folder: str) -> list[Entry]:
        with self._accessing(folder) as ftp:
            try:
                kinds = {name: facts.get("type", "").lower() for name, facts in ftp.mlsd(folder)}
            except ftplib.error_perm as error:
                if not str(error).startswith(("500", "502")):
                    raise
                return self._entries_without_mlsd(folder)
        return [Entry(name, kind == "dir") for name, kind in kinds.items() if kind not in ("cdir", "pdir")]

    def size(self, path: str) -> int:
        with self._accessing(path) as ftp:
            ftp.voidcmd("TYPE I")
            return int(ftp.size(path))

    def modified(self, path: str) -> float:
        with self._accessing(path) as ftp:
            stamp = ftp.sendcmd(f"MDTM {path}")[4:18]
        return datetime.strptime(stamp, "%Y%m%d%H%M%S").replace(tzinfo=timezone.utc).timestamp()

    def read(self, path: str, offset: int, into: memoryview) -> int:
        wanted, done = min(len(into), self.size(path) - offset), 0
        if wanted <= 0:
            return 0
        with self._accessing(path) as ftp:
            with ftp.transfercmd(f"RETR {path}", offset or None) as data:
                while done < wanted:
                    if not (count := data.recv_into(into[done:wanted])):
                        raise ConnectionError("the reply broke off")
                    done += count
            with suppress(ftplib.error_temp):  # Hanging up is how a range ends, and the server says so.
                ftp.voidresp()
        return done

    def upload(self, path: str, stream: Stream) -> None:
        pieces = _pieces(stream)
        try:
            self.fs.ftp.storbinary(f"STOR {path}", SimpleNamespace(read=lambda _: next(pieces, b"")))
        except ConnectionError:
            self.fs.ftp.voidresp()  # Raises the server's reason for hanging up, such as a full disk.
            raise

    def delete(self, path: str) -> None:
        with self._accessing(path) as ftp:
            ftp.delete(path)

    def _entries_without_mlsd(self, folder: str) -> list[Entry]:
        lines: list[str] = []
        self.fs.ftp.cwd(folder)
        self.fs.ftp.retrlines("LIST -a", lines.append)
        rows = [row for line in lines if len(row := line.split(maxsplit=8)) == 9]
        if lines and not rows and not lines[0].startswith("total"):
            raise OSError("the server has neither MLSD nor listings in the style of Unix")
        return [Entry(row[8], row[0][0] == "d") for row in rows if row[8] not in (".", "..")]

    @contextmanager
    def _accessing(self, path: str) -> Iterator[Any]:
        """FTP has one code for "absent" and "forbidden"; the parent's listing tells them apart."""
        try:
            yield self.fs.ftp
        except ftplib.error_perm as error:
            parent, name = posixpath.split(path)
            says_so = "no such file" in str(error).lower()  # By the time of a listing, it may be back.
            if name and (says_so or name not in {entry.name for entry in self.entries(parent)}):
                raise FileNotFoundError(path) from None
            raise


_KINDS: dict[str, type[Backend]] = {
    "file": Local,
    "ftp": Ftp,
    "s3": S3,
    "sftp": Sftp,
    **dict.fromkeys(("gs", "gcs", "abfs", "az", "oss", "oci"), Bucket),
}


def adapt(fs: Any, root: str) -> Backend:
    from fsspec.implementations.dirfs import DirFileSystem

    while isinstance(fs, DirFileSystem):  # It would hide what kind of storage lies below.
        fs, root = fs.fs, f"{fs.path}/{root}" if root != fs.path else root
    # Not given as an option, since sftp and others pass on to their client what they do not know.
    fs.dircache.use_listings_cache = False
    fs.dircache.clear()
    protocols = [fs.protocol] if isinstance(fs.protocol, str) else fs.protocol
    return next((_KINDS[name] for name in protocols if name in _KINDS), Backend)(fs, root)


def _pieces(stream: Stream) -> Iterator[memoryview]:
    """Small enough that a slow link still shows signs of life."""
    for block in stream:
        for start in range(0, len(block.data), _PIECE):
            stream.alive()
            yield block.data[start : start + _PIECE]
