"""One run's folder on one tier: its files, copies, marks and leases, stored through a driver."""

import math
import time
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from tierctl.errors import Corrupt, Denied, Frozen, Missing
from tierctl.tiers import layout
from tierctl.tiers.blocks import Buffers, Source
from tierctl.tiers.driver import Driver, Entry, Space, Stat, Stream, Thaw
from tierctl.tiers.format import document
from tierctl.tiers.format.leases import LIFETIME, NEVER, Lease, Purpose, new_token
from tierctl.tiers.format.limits import MAX_DOCUMENT_SIZE
from tierctl.tiers.format.manifest import Compression, Manifest
from tierctl.tiers.format.marks import Mark, decode_mark, is_mark_name
from tierctl.tiers.lease_renewal import HeldLease
from tierctl.tiers.residency import require_residency
from tierctl.tiers.util.backoff import Backoff
from tierctl.tiers.util.log import ignoring, log
from tierctl.tiers.util.threads import for_each, pipeline
from tierctl.tiers.watchdog import Watchdog

R = TypeVar("R")

_FIRST_READ = 1 << 16
_LEASE_POLLING = Backoff(0.01, 2)


class Tier:
    """One run's folder on one tier. Names are relative to that folder.

    Every call to the driver has a timeout, and its errors name the tier.
    """

    def __init__(
        self,
        name: str,
        driver: Driver,
        run: str,
        timeout: float | None,
        compression: Compression | None = None,
        regions: Sequence[str] | None = None,
    ) -> None:
        """`compression` applies to new copies; an existing copy's manifest says how it is stored.

        With `regions`, nothing is listed or written until the tier is known to be in one of them.
        """
        self.compression = compression
        self.name = name
        self.driver = driver
        driver.timeout = timeout or driver.timeout
        self.run = run
        self.watchdog = Watchdog(name, timeout)
        self._unchecked_regions = regions

    def require_residency(self) -> None:
        """Raise ResidencyViolation unless the tier is in an allowed region. Success is remembered."""
        if regions := self._unchecked_regions:
            self.watchdog.call(partial(require_residency, self.driver, regions))
            self._unchecked_regions = None

    def locate(self, name: str = "") -> str:
        """The full path or URL of a name."""
        return f"{self.driver.path}/{self.run}/{name}".rstrip("/")

    def describe(self, name: str) -> str:
        """The tier and the full path of a name, for a message."""
        return f'tier "{self.name}": {self.locate(name)}'

    # Files

    def list_folder(self, folder: str = "") -> list[Entry]:
        self.require_residency()
        return list(self._call(self.driver.list, folder))

    def open(self, name: str, buffers: Buffers | None = None, *, mapped: bool = False) -> Source:
        """Open a file for reads of ranges. With `mapped`, a file in memory is read without a copy."""
        if mapped and (whole := self._call(self.driver.map, name)) is not None:
            return lambda offset, size: whole[offset : offset + size]
        read_at = self._call(self.driver.open, name)
        take_buffer = (buffers or Buffers()).take

        def read(offset: int, size: int) -> memoryview:
            buffer = take_buffer(size)
            return buffer[: self.watchdog.call(partial(read_at, offset, buffer))]

        return read

    def read(self, name: str, limit: int = MAX_DOCUMENT_SIZE) -> bytes:
        """Read a whole small file. Raises Corrupt if it has more than `limit` bytes."""
        if len(data := self._read_start(name, limit + 1)) > limit:
            raise Corrupt(f"{self.describe(name)} is larger than {limit} bytes")
        return data

    def _read_start(self, name: str, most: int = MAX_DOCUMENT_SIZE + 1) -> bytes:
        """Read up to `most` bytes. The buffer grows with the file, so a high limit costs no memory."""
        data = bytearray()
        while len(data) < most:
            buffer = memoryview(bytearray(min(max(_FIRST_READ, 3 * len(data)), most - len(data))))
            count = self._call(self.driver.read, name, len(data), buffer)
            data += buffer[:count]
            if count < len(buffer):
                break
        return bytes(data)

    def write(self, name: str, content: bytes | Stream) -> None:
        self.require_residency()
        stream = Stream.of(content) if isinstance(content, bytes) else content
        self.watchdog.write(partial(self.driver.write, f"{self.run}/{name}"), stream)

    def delete(self, name: str) -> None:
        self._call(self.driver.delete, name)

    def modified(self, name: str) -> float | None:
        return self._call(self.driver.modified, name)

    def stat(self, name: str) -> Stat | None:
        return self._call(self.driver.stat, name)

    def sync(self, folder: str) -> None:
        """Make a folder's files durable. Their writer may not have synced them yet, or may be dead."""
        with ignoring(Missing, Denied, doing="syncing another writer's files"):
            self._call(self.driver.sync, folder)

    def tidy(self, folder: str = "") -> None:
        self._call(self.driver.tidy, folder)

    def space(self) -> Space | None:
        return self.watchdog.call(self.driver.space)

    def _call(self, method: Callable[..., R], name: str, *arguments: Any) -> R:
        """Call a method of the driver on a name in the run's folder, with the timeout."""
        return self.watchdog.call(partial(method, f"{self.run}/{name}".rstrip("/"), *arguments))

    # Copies

    def manifest(self, checkpoint: str) -> Manifest:
        """The manifest of a checkpoint or of its weights. In memory, the whole copy has the weights."""
        name = f"{checkpoint}/{layout.MANIFEST}"
        try:
            data = self._read_start(name)
        except Missing:
            if self.driver.per_node and layout.is_weights_id(checkpoint):  # It may be another node's memory.
                whole = self.manifest(layout.checkpoint_of(checkpoint))
                if whole.joined and whole.weights:
                    return whole.weights_only()
            raise
        manifest = document.decode(Manifest, data, self.describe(name), MAX_DOCUMENT_SIZE)
        if manifest.id != checkpoint:
            raise Corrupt(f"{self.describe(name)} belongs to {manifest.id}")
        return manifest

    def has(self, checkpoint: str) -> bool:
        """Whether the tier has that copy, sealed by a readable manifest."""
        try:
            self.manifest(checkpoint)
        except (Missing, Corrupt):
            return False
        return True

    def thaw(self, checkpoint: str, without: Container[str] = ()) -> Thaw | None:
        """Start to thaw a copy, except for the components in `without`.

        Returns the longest estimate, or None if all the files are readable.
        """
        paths = [path for path in self._finished_files(checkpoint) if path.partition("/")[0] not in without]
        thaws = pipeline(partial(self._call, self.driver.thaw), paths, self.driver.parallelism)
        return max(filter(None, thaws), default=None)

    def is_frozen(self, checkpoint: str) -> bool:
        """Whether any file of a copy needs a thaw. It uses `open`, since on Lustre `read` starts one."""
        try:
            self._for_each_file(lambda path: self.open(path)(0, 1), self._finished_files(checkpoint))
        except Frozen:
            return True
        return False

    def seal(self, manifest: Manifest) -> None:
        """Write a copy's manifest. Only `CopyWriter` calls this, since it knows when that is safe."""
        name = f"{manifest.id}/{layout.MANIFEST}"
        self.write(name, document.encode_checked(manifest, self.describe(name)))

    def files(self, checkpoint: str) -> list[str]:
        """The names of tierctl's files in a copy's folder. Files that others put there are left out."""

        def walk(inner: str) -> Iterator[str]:
            for entry in self.list_folder(f"{checkpoint}/{inner}"):
                if not entry.is_folder:
                    yield inner + entry.name
                elif inner or entry.name in layout.FOLDERS:
                    yield from walk(f"{inner}{entry.name}/")

        return [name for name in walk("") if layout.is_own_file(name)]

    def erase(self, checkpoint: str) -> None:
        """Delete a copy. The manifest is deleted first, so that an incomplete copy is never listed."""
        self._require_known_format(checkpoint)
        self.delete(f"{checkpoint}/{layout.MANIFEST}")
        self.delete_files(checkpoint, self.files(checkpoint))
        self.tidy(checkpoint)

    def _require_known_format(self, checkpoint: str) -> None:
        """Raise NewerFormat if a later release wrote the copy. The caller's listing may be out of date.

        It reads the manifest and the start of one record, and starts no thaw.
        """
        with ignoring(Missing, Corrupt, Frozen, Denied, doing="reading the format of a copy to be deleted"):
            for part in self.manifest(checkpoint).parts_here[:1]:
                name = f"{checkpoint}/{layout.record_name(part)}"
                start = self.open(name)(0, document.START_SIZE)
                document.require_known_format(bytes(start), self.describe(name))

    def delete_files(self, checkpoint: str, names: Iterable[str]) -> None:
        self._for_each_file(self.delete, [layout.path_of(checkpoint, name) for name in names])

    def _finished_files(self, checkpoint: str) -> list[str]:
        """The paths of the files of a copy and of its components."""
        files = {checkpoint: self.files(checkpoint)}
        with ignoring(Missing, Corrupt, Frozen, doing="looking up the components of a copy"):
            copy = self.manifest(checkpoint)
            files |= {id: self.files(id) for id in copy.components}
            for id in filter(layout.is_component_id, files):
                files[id] = _stored_as(files[id], copy.compression)
        paths = (f"{folder}/{name}" for folder, names in files.items() for name in names)
        return [path for path in paths if not layout.is_temporary(path)]

    def _for_each_file(self, call: Callable[[str], object], paths: list[str]) -> None:
        for_each(call, paths, min(self.driver.parallelism, 1 + len(paths) // 8))

    # Marks

    def mark_names(self) -> list[str]:
        return [entry.name for entry in self.list_folder(layout.MARKS) if is_mark_name(entry.name)]

    def mark(self, name: str) -> Mark:
        path = f"{layout.MARKS}/{name}"
        return decode_mark(name, self._read_start(path), self.describe(path))

    def add_mark(self, mark: Mark) -> None:
        path = f"{layout.MARKS}/{mark.name}"
        self.write(path, document.encode_checked(mark, self.describe(path)))

    def add_missing_marks(self, marks: Iterable[Mark]) -> None:
        present = self.mark_names()
        for mark in marks:
            if mark.name not in present:
                self.add_mark(mark)

    def remove_mark(self, name: str) -> None:
        self.delete(f"{layout.MARKS}/{name}")

    # Leases

    def leases(self) -> list[Lease]:
        return [lease for entry in self.list_folder(layout.LEASES) if (lease := Lease.parse(entry.name))]

    def add_lease(self, lease: Lease) -> None:
        self.write(f"{layout.LEASES}/{lease.name}", b"")

    def remove_lease(self, lease: Lease) -> None:
        self.delete(f"{layout.LEASES}/{lease.name}")

    def leases_for(self, checkpoint: str, purpose: Purpose) -> list[Lease]:
        """The leases with that purpose on a copy, live or not."""
        return [lease for lease in self._leases_on(checkpoint) if lease.purpose == purpose]

    def writers(self, checkpoint: str) -> set[str]:
        """The tokens of the live write leases on that copy."""
        return {lease.token for lease in self.leases_for(checkpoint, "write") if lease.is_live(time.time())}

    def remove_leases(self, checkpoint: str, purpose: Purpose) -> None:
        """Remove all leases with that purpose from a copy."""
        for lease in self.leases_for(checkpoint, purpose):
            self.remove_lease(lease)

    def damage_in(self, copy: Manifest) -> list[Lease]:
        """The damage leases on a copy and on its components."""
        folders = {copy.id, *copy.components}
        return [lease for lease in self.leases() if lease.purpose == "damage" and lease.checkpoint in folders]

    def clear_damage(self, copy: Manifest) -> None:
        """Remove the damage leases of a copy whose files, and whose components' files, are all intact."""
        for lease in self.damage_in(copy):
            self.remove_lease(lease)

    def note_damage(self, checkpoint: str) -> None:
        """Record that a copy is damaged, so that no later plan deletes a good copy in favour of it."""
        if not self.leases_for(checkpoint, "damage"):
            self.add_lease(Lease(checkpoint, "damage", NEVER))

    @contextmanager
    def leased(self, checkpoint: str, purpose: Purpose, token: str | None = None) -> Iterator[list[Lease]]:
        """Hold and renew a lease during the block. Yields the live leases of others on the same copy."""
        held = Lease(checkpoint, purpose, int(time.time() + LIFETIME), token=token or new_token())
        with HeldLease(held, self.add_lease, self.remove_lease):
            yield self._other_leases(held)

    @contextmanager
    def writing(self, checkpoint: str, *, alone: bool = True, portion: str = "") -> Iterator[None]:
        """Hold the write lease on a copy. It first waits for deleters and, if `alone`, for earlier writers.

        `portion` is for tasks that divide a copy among them. Its first six hex digits identify the division,
        and its last six this task's piece. A task does not wait for other pieces of the same division.
        """
        token = new_token() + portion

        def has_priority(other: Lease) -> bool:
            is_other_piece = other.token[-12:-6] == portion[:6] and other.token[-6:] != portion[6:]
            is_earlier_writer = other.purpose == "write" and other.token < token
            return other.purpose == "delete" or (alone and is_earlier_writer and not is_other_piece)

        with self.leased(checkpoint, "write", token) as others:
            if ahead := {other.token for other in others if has_priority(other)}:
                self.wait_for_leases(checkpoint, lambda lease: lease.token in ahead)
            yield

    def wait_for_leases(
        self, checkpoint: str, must_wait: Callable[[Lease], bool], deadline: float = math.inf
    ) -> None:
        """Wait until no live lease on the copy satisfies `must_wait`, or until the monotonic `deadline`.

        The wait also ends without a deadline, since leases expire.
        """
        delays = _LEASE_POLLING.delays()
        while time.monotonic() < deadline:
            if not any(must_wait(each) and each.is_live(time.time()) for each in self._leases_on(checkpoint)):
                return
            log.debug('tier "%s": waiting for a lease on %s to end', self.name, checkpoint)
            time.sleep(next(delays))

    def _leases_on(self, checkpoint: str) -> list[Lease]:
        return [lease for lease in self.leases() if lease.checkpoint == checkpoint]

    def _other_leases(self, held: Lease) -> list[Lease]:
        """The live leases of others on the same copy.

        A writer or deleter takes over the work of earlier ones, so it removes their dead leases.
        """
        live = []
        for lease in (each for each in self._leases_on(held.checkpoint) if each.token != held.token):
            if lease.is_live(time.time()):
                live.append(lease)
            elif held.purpose in ("write", "delete"):
                self.remove_lease(lease)
        return live


def _stored_as(names: list[str], compression: Compression | None) -> list[str]:
    """The files of a component that a copy with this compression reads. A component may have both forms."""
    if compression:
        found = set(names)
        return [name for name in names if f"{layout.COMPRESSED}/{name}" not in found]
    return [name for name in names if name.partition("/")[0] not in (layout.COMPRESSED, layout.INDEXES)]
