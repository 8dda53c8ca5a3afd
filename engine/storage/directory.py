"""Reads another tool's checkpoint folder: its step, its files, and whether it is still being written."""

import hashlib
import os
import re
import stat
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from tierctl._native import chunk_checksums
from tierctl.engine.storage.truncation import sign_of_truncation
from tierctl.errors import Error, Refused, UsageError
from tierctl.tiers import layout
from tierctl.tiers.blocks import Block, Buffers, block_ranges
from tierctl.tiers.drivers.direct_io import DirectFile
from tierctl.tiers.format.manifest import File

_NUMBER = r"([0-9]{1,18})(?![0-9a-z]|\.[0-9]|_[0-9]{3}\b)"
_STATED_STEPS = [
    re.compile(rf"(?:steps?|iter(?:ation)?)[-_=. ]?{_NUMBER}"),
    re.compile(rf"(?:checkpoint|ckpt)[-_=. ]?{_NUMBER}(?![-_][0-9])"),
]
_ONLY_NUMBER = re.compile(rf"^[^0-9]*(?<![-_.]v)(?<!^v){_NUMBER}$")
_DRAFT = re.compile(r"^\.?te?mp[-_.]|[-_.](te?mp|partial|unfinished|incomplete|orbax-checkpoint-tmp.*)$")


def step_in(name: str) -> int | None:
    """The step that a name states, or else the only number in it, as in model_500. None if it has neither."""
    return _first_match(name, [*_STATED_STEPS, _ONLY_NUMBER])


def step_stated_in(name: str) -> int | None:
    """The step in a name like checkpoint-500, global_step500, iter_0000500 or epoch=3-step=500, or None."""
    return _first_match(name, _STATED_STEPS)


def _first_match(name: str, patterns: list[re.Pattern[str]]) -> int | None:
    matches = (pattern.findall(name.lower()) for pattern in patterns)
    return next((int(numbers[-1]) for numbers in matches if numbers), None)


def is_draft(path: str) -> bool:
    """Whether the path has a name that tools give to a checkpoint until it is complete."""
    return _DRAFT.search(os.path.basename(path).lower()) is not None


class StillBeingWritten(Refused):
    """A folder's writer seems not to have finished. `sign` describes the evidence."""

    def __init__(self, path: str, sign: str) -> None:
        super().__init__(f"{path} seems to be still being written: {sign}; try again once it is complete")
        self.sign = sign


class Member(NamedTuple):
    """A file in a `Folder`. Its name is relative to the folder."""

    name: str
    size: int
    executable: bool
    identity: tuple[int, int]
    """Device and inode."""
    modified_ns: int
    changed_ns: int


@dataclass(frozen=True)
class Folder:
    """The files of a folder at one moment. Links are followed, since an archive must hold the bytes."""

    path: str
    files: tuple[Member, ...]
    empty_folders: tuple[str, ...]
    is_one_file: bool = False
    """Whether `path` is a file, which counts as a folder that holds only that file."""
    _buffers: Buffers = field(default_factory=Buffers, compare=False)

    @classmethod
    def scan(cls, path: str, only: Iterable[str] = ("",)) -> "Folder":
        """List the folder recursively, or `only` these names in it. `path` may also be a single file."""
        root, is_one_file = path, os.path.isfile(path)
        if is_one_file:
            root, *only = os.path.split(path)
        try:
            found = [item for name in only for item in _walk(root, name, ())]
        except FileNotFoundError as error:
            if os.path.islink(error.filename):
                raise UsageError(f"{error.filename} is a link to nothing") from None
            raise StillBeingWritten(path, f"{error.filename} has vanished") from None
        except OSError as error:
            raise Error(f"cannot read {error.filename or path}: {error.strerror}") from None
        found.sort(key=lambda item: item[0])
        files = tuple(member for _, member in found if member)
        return cls(path, files, tuple(name for name, member in found if not member), is_one_file)

    @property
    def root(self) -> str:
        """The folder to which the names of the files are relative."""
        return os.path.dirname(self.path) if self.is_one_file else self.path

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def modified(self) -> float:
        """When its newest file was written, but not later than now."""
        return min(time.time(), max(file.modified_ns for file in self.files) / 1e9)

    @property
    def fingerprint(self) -> str:
        """A digest that changes when any file is touched. It omits device numbers, which vary by node."""
        files = [file._replace(identity=(0, file.identity[1])) for file in self.files]
        return hashlib.sha256(repr((files, self.empty_folders)).encode()).hexdigest()

    def blocks(self, member: Member, checksums: list[int] | None = None) -> Iterator[Block]:
        """Read a file as blocks, and append the checksum of each chunk to `checksums`."""
        path = os.path.join(self.root, member.name)
        try:
            file = DirectFile(path, os.O_RDONLY)
            for offset, size in block_ranges(0, member.size):
                data = self._buffers.take(size)
                if file.read_at(offset, data) < size:
                    raise StillBeingWritten(self.path, f"{member.name} has shrunk")
                found = chunk_checksums(data)
                if checksums is not None:
                    checksums += found
                yield Block.from_chunks(data, found)
        except FileNotFoundError:
            raise StillBeingWritten(self.path, f"{member.name} has vanished") from None
        except OSError as error:
            raise Error(f"cannot read {path}: {error.strerror}") from None

    def checksummed(self, member: Member, sink: Callable[[Iterator[Block]], object] | None = None) -> File:
        """Read a file and return its entry for a record. `sink`, if given, must consume all its blocks."""
        checksums: list[int] = []
        consume = sink or deque[Block](maxlen=0).extend
        consume(self.blocks(member, checksums))
        extra = {"executable": True} if member.executable else {}
        return File(name=f"{layout.FILES}/{member.name}", size=member.size, checksums=checksums, **extra)

    def is_only_link(self, member: Member) -> bool:
        """Whether this is the file's only name, so that it cannot be changed through another link."""
        path = os.path.join(os.path.realpath(self.root), member.name)
        with suppress(FileNotFoundError):
            return os.path.realpath(path) == path and os.stat(path).st_nlink == 1
        return False

    def require_same_bytes(self) -> None:
        """Raise if a file has been written to. Unlike `require_unchanged`, it allows new links and files."""
        now = Folder.scan(self.path, (file.name for file in self.files))
        for before, after in zip(self.files, now.files, strict=False):
            if before._replace(changed_ns=0) != after._replace(changed_ns=0):
                raise StillBeingWritten(self.path, f"{before.name} has changed")

    def await_quiet(self, seconds: float) -> None:
        """Wait until nothing has changed for `seconds`. Raises StillBeingWritten at any sign of a writer."""
        if is_draft(self.path):
            raise StillBeingWritten(self.path, "its name is that of an unfinished checkpoint")
        if not self.files:
            raise StillBeingWritten(self.path, "it holds no files")
        if self.is_one_file and not self.size:
            raise StillBeingWritten(self.path, "it is empty")
        self._require_no_writer()
        quiet_for = time.time() - max(file.changed_ns for file in self.files) / 1e9
        time.sleep(min(seconds, max(0, seconds - quiet_for)))
        self.require_unchanged()
        if seconds and (sign := sign_of_truncation(self.root, [file.name for file in self.files])):
            raise StillBeingWritten(self.path, f"{sign} (--settle 0 skips this check)")

    def require_unchanged(self) -> None:
        """Raise StillBeingWritten if anything in the folder has changed since the scan."""
        now = Folder.scan(self.path)
        if now != self:
            names = {file.name for file in {*now.files} ^ {*self.files}} or {"a folder"}
            raise StillBeingWritten(self.path, f"{min(names)} has changed")

    def _require_no_writer(self) -> None:
        """Raise if a file is open for writing.

        The check covers only the local processes that this user may inspect.
        """
        names = {file.identity: file.name for file in self.files}
        targets = {os.path.realpath(os.path.join(self.root, file.name)) for file in self.files}
        for pid in filter(str.isdecimal, os.listdir("/proc")):
            for descriptor in _descriptors_for_writing(pid, targets):
                with suppress(OSError):
                    opened = os.stat(descriptor)
                    if name := names.get((opened.st_dev, opened.st_ino)):
                        raise StillBeingWritten(self.path, f"process {pid} has {name} open for writing")


def _descriptors_for_writing(pid: str, targets: set[str]) -> Iterator[str]:
    """Yield a process's /proc links to `targets` that are open for writing.

    It compares the text of each link, since following one into a dead mount would hang.
    """
    with suppress(OSError):
        for number in os.listdir(f"/proc/{pid}/fd"):
            link = f"/proc/{pid}/fd/{number}"
            with suppress(OSError):
                if os.readlink(link) in targets and os.lstat(link).st_mode & stat.S_IWUSR:
                    yield link


def _walk(
    root: str, inner: str, ancestors: tuple[tuple[int, int], ...]
) -> Iterator[tuple[str, Member | None]]:
    """Yield (name, member) for each file, and (name, None) for each empty folder."""
    path = os.path.join(root, inner) if inner else root
    found = os.stat(path)
    identity = found.st_dev, found.st_ino
    if any("\ud800" <= character <= "\udfff" for character in inner) or layout.is_temporary(inner):
        raise UsageError(f"{path!a} cannot be stored under that name; rename it")
    if stat.S_ISREG(found.st_mode):
        executable = bool(found.st_mode & stat.S_IXUSR)
        yield inner, Member(inner, found.st_size, executable, identity, found.st_mtime_ns, found.st_ctime_ns)
    elif not stat.S_ISDIR(found.st_mode):
        raise UsageError(f"{path} is neither a file nor a folder")
    elif identity in ancestors:
        raise UsageError(f"{path} is a link to a folder that contains it")
    elif names := os.listdir(path):
        for name in names:
            yield from _walk(root, os.path.join(inner, name), (*ancestors, identity))
    elif inner:
        yield inner, None
