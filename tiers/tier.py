"""One run's folder on one tier: copies, marks and leases on top of a driver's bytes."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from tierctl.errors import Corrupt, Denied, Frozen, Missing
from tierctl.tiers import layout
from tierctl.tiers.blocks import Buffers
from tierctl.tiers.driver import Driver, Entry, Space, Stat, Stream, Thaw
from tierctl.tiers.format import document
from tierctl.tiers.format.leases import LIFETIME, NEVER, Lease, Purpose, new_token
from tierctl.tiers.format.limits import MAX_DOCUMENT_SIZE
from tierctl.tiers.format.manifest import Compression, Manifest
from tierctl.tiers.format.marks import Mark, decode_mark, is_mark_name
from tierctl.tiers.lease_renewal import holding
from tierctl.tiers.residency import require_residency
from tierctl.tiers.source import open_source
from tierctl.tiers.util.threads import for_each, pipeline
from tierctl.tiers.watchdog import Watchdog

_FIRST_READ = 1 << 16


class Tier:
    """Every method has a deadline, and its errors name the tier. Names are relative to the run."""

    def __init__(
        self,
        name: str,
        driver: Driver,
        run: str,
        timeout: float | None,
        compression: Compression | None = None,
        regions: Sequence[str] | None = None,
    ) -> None:
        """`compression` is for new copies; each copy's manifest says what it has.

        With `regions`, nothing is listed or written until the tier is known to lie in one of them.
        """
        self.compression = compression
        self.name = name
        self.driver = driver
        driver.timeout = timeout or driver.timeout
        self.run = run
        self.watchdog = Watchdog(name, timeout)
        self._unproven = regions

    def require_residency(self) -> None:
        if regions := self._unproven:
            self.watchdog.call(partial(require_residency, self.driver, regions))
            self._unproven = None

    def locate(self, name: str = "") -> str:
        return f"{self.driver.path}/{self.run}/{name}".rstrip("/")

    def describe(self, name: str) -> str:
        return f'tier "{self.name}": {self.locate(name)}'

    # Files

    def list_folder(self, folder: str = "") -> list[Entry]:
        self.require_residency()
        return list(self.watchdog.call(partial(self.driver.list, f"{self.run}/{folder}".rstrip("/"))))

    def read(self, name: str, limit: int = MAX_DOCUMENT_SIZE) -> bytes:
        """A whole small file."""
        if len(data := self._read_start(name, limit + 1)) > limit:
            raise Corrupt(f"{self.describe(name)} is larger than {limit} bytes")
        return data

    def _read_start(self, name: str, most: int) -> bytes:
        """Memory grows with what is really there."""
        data = bytearray()
        while len(data) < most:
            buffer = memoryview(bytearray(min(max(_FIRST_READ, 3 * len(data)), most - len(data))))
            count = self.watchdog.call(partial(self.driver.read, f"{self.run}/{name}", len(data), buffer))
            data += buffer[:count]
            if count < len(buffer):
                break
        return bytes(data)

    def write(self, name: str, content: bytes | Stream) -> None:
        self.require_residency()
        stream = Stream.of(content) if isinstance(content, bytes) else content
        self.watchdog.write(partial(self.driver.write, f"{self.run}/{name}"), stream)

    def delete(self, name: str) -> None:
        self.watchdog.call(partial(self.driver.delete, f"{self.run}/{name}"))

    def modified(self, name: str) -> float | None:
        return self.watchdog.call(partial(self.driver.modified, f"{self.run}/{name}"))

    def stat(self, name: str) -> Stat | None:
        return self.watchdog.call(partial(self.driver.stat, f"{self.run}/{name}"))

    def sync(self, folder: str) -> None:
        """Make durable what another writer has not synced yet, or was killed before it could."""
        with suppress(Missing, Denied):
            self.watchdog.call(partial(self.driver.sync, f"{self.run}/{folder}"))

    def tidy(self, folder: str = "") -> None:
        self.watchdog.call(partial(self.driver.tidy, f"{self.run}/{folder}".rstrip("/")))

    def space(self) -> Space | None:
        return self.watchdog.call(self.driver.space)

    # Copies

    def manifest(self, checkpoint: str) -> Manifest:
        name = f"{checkpoint}/{layout.MANIFEST}"
        data = self._read_start(name, MAX_DOCUMENT_SIZE + 1)
        manifest = document.decode(Manifest, data, self.describe(name), MAX_DOCUMENT_SIZE)
        if manifest.id != checkpoint:
            raise Corrupt(f"{self.describe(name)} belongs to {manifest.id}")
        return manifest

    def has(self, checkpoint: str) -> bool:
        """Whether a readable manifest seals that copy."""
        try:
            self.manifest(checkpoint)
        except (Missing, Corrupt):
            return False
        return True

    def thaw(self, checkpoint: str) -> Thaw | None:
        """Of all the copy's files. None if they are readable now."""

        def thaw_file(name: str) -> Thaw | None:
            return self.watchdog.call(partial(self.driver.thaw, f"{self.run}/{checkpoint}/{name}"))

        names = [name for name in self.files(checkpoint) if not layout.is_temporary(name)]
        return max(filter(None, pipeline(thaw_file, names, self.driver.parallelism)), default=None)

    def is_frozen(self, checkpoint: str) -> bool:
        """Asks for one byte of each file, and through `open`, since on Lustre `read` starts a thaw."""

        def touch(name: str) -> None:
            path = f"{self.run}/{checkpoint}/{name}"
            self.watchdog.call(lambda: self.driver.open(path)(0, memoryview(bytearray(1))))

        names = [name for name in self.files(checkpoint) if not layout.is_temporary(name)]
        try:
            for_each(touch, names, min(self.driver.parallelism, 1 + len(names) // 8))
        except Frozen:
            return True
        return False

    def seal(self, manifest: Manifest) -> None:
        """Write a copy's manifest. For `CopyWriter`, which knows when that is safe."""
        name = f"{manifest.id}/{layout.MANIFEST}"
        self.write(name, document.encode_checked(manifest, self.describe(name)))

    def finish_seal(self, checkpoint: str) -> None:
        """For a manifest that another writer has not synced yet, or was killed before it could."""
        self.sync(checkpoint)

    def files(self, checkpoint: str) -> list[str]:
        """tierctl's files in that checkpoint's folder. Whatever else someone put there is not ours."""

        def walk(inner: str) -> Iterator[str]:
            for entry in self.list_folder(f"{checkpoint}/{inner}"):
                if not entry.is_folder:
                    yield inner + entry.name
                elif inner or entry.name in layout.FOLDERS:
                    yield from walk(f"{inner}{entry.name}/")

        return [name for name in walk("") if layout.is_own_file(name)]

    def erase(self, checkpoint: str) -> None:
        """The manifest goes first, so that a copy is unlisted before it is incomplete."""
        self._require_known_format(checkpoint)
        self.delete(f"{checkpoint}/{layout.MANIFEST}")
        self.delete_files(checkpoint, self.files(checkpoint))
        self.tidy(checkpoint)

    def _require_known_format(self, checkpoint: str) -> None:
        """Whoever asks, and whatever they saw before. One record speaks for all, and is not thawed."""
        with suppress(Missing, Corrupt, Frozen, Denied):
            for part in self.manifest(checkpoint).parts_here[:1]:
                name = f"{checkpoint}/{layout.record_name(part)}"
                source = open_source(self.driver, self.watchdog, f"{self.run}/{name}", Buffers(), False)
                document.require_known_format(bytes(source(0, document.START_SIZE)), self.describe(name))

    def delete_files(self, checkpoint: str, names: list[str]) -> None:
        paths = [f"{checkpoint}/{name}" for name in names]
        for_each(self.delete, paths, min(self.driver.parallelism, 1 + len(paths) // 8))

    # Marks

    def mark_names(self) -> list[str]:
        return [entry.name for entry in self.list_folder(layout.MARKS) if is_mark_name(entry.name)]

    def mark(self, name: str) -> Mark:
        path = f"{layout.MARKS}/{name}"
        return decode_mark(name, self._read_start(path, MAX_DOCUMENT_SIZE + 1), self.describe(path))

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

    def lasting(self, checkpoint: str, purpose: Purpose) -> list[Lease]:
        return [
            lease for lease in self.leases() if (lease.checkpoint, lease.purpose) == (checkpoint, purpose)
        ]

    def writers(self, checkpoint: str) -> set[str]:
        """The tokens of the live write leases on that copy."""
        return {lease.token for lease in self.lasting(checkpoint, "write") if lease.is_live(time.time())}

    def lift(self, checkpoint: str, purpose: Purpose) -> None:
        for lease in self.lasting(checkpoint, purpose):
            self.remove_lease(lease)

    def note_damage(self, checkpoint: str) -> None:
        """So that no later plan gives up a good copy for this one."""
        if not self.lasting(checkpoint, "damage"):
            self.add_lease(Lease(checkpoint, "damage", NEVER))

    @contextmanager
    def leased(self, checkpoint: str, purpose: Purpose, token: str | None = None) -> Iterator[list[Lease]]:
        """Hold and renew a lease. Gives the live leases that others have on the same copy."""
        held = Lease(checkpoint, purpose, int(time.time() + LIFETIME), token=token or new_token())
        with holding(held, self.add_lease, self.remove_lease):
            yield self._rivals(held)

    @contextmanager
    def writing(self, checkpoint: str, *, alone: bool = True, portion: str = "") -> Iterator[None]:
        """Hold the lease for making a copy, once deleters and, if `alone`, earlier writers are done.

        A `portion` is six hex digits for a way to divide the copy, and six for one piece of it. Writers
        of the other pieces are not waited for.
        """
        mine = new_token() + portion

        def is_ahead(rival: Lease) -> bool:
            is_sibling = rival.token[-12:-6] == portion[:6] and rival.token[-6:] != portion[6:]
            is_earlier_writer = rival.purpose == "write" and rival.token < mine
            return rival.purpose == "delete" or (alone and is_earlier_writer and not is_sibling)

        with self.leased(checkpoint, "write", mine) as rivals:
            ahead = {rival.token for rival in rivals if is_ahead(rival)}
            if ahead:
                self.wait_for_leases(checkpoint, lambda lease: lease.token in ahead)
            yield

    def wait_for_leases(
        self, checkpoint: str, blocks_us: Callable[[Lease], bool], deadline: float = math.inf
    ) -> None:
        """Until no such lease on the copy is live, or the monotonic `deadline`. Leases always end."""
        pause = 0.01
        while time.monotonic() < deadline and any(
            lease.checkpoint == checkpoint and blocks_us(lease) and lease.is_live(time.time())
            for lease in self.leases()
        ):
            time.sleep(pause)
            pause = min(2 * pause, 2)

    def _rivals(self, held: Lease) -> list[Lease]:
        """A writer or deleter takes over from those before it, and so clears their dead leases."""
        live = []
        for lease in self.leases():
            if lease.checkpoint != held.checkpoint or lease.token == held.token:
                continue
            if lease.is_live(time.time()):
                live.append(lease)
            elif held.purpose in ("write", "delete"):
                self.remove_lease(lease)
        return live
