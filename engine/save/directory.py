"""Implements `save_dir`: the ranks write into a scratch folder, whose files then become a checkpoint."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tierctl.engine.distributed.scratch_dir import ScratchDir
from tierctl.engine.memory.pool import Pool
from tierctl.engine.memory.slots import residents_of
from tierctl.engine.save.commit import CommitResult, Committer
from tierctl.engine.save.request import SaveRequest
from tierctl.engine.save.staged_part import StagedPart
from tierctl.engine.state.devices.gpu import memory_in_use
from tierctl.engine.state.shards.boxes import split_evenly
from tierctl.engine.storage.copy_writer import CopyWriter
from tierctl.engine.storage.directory import Folder, Member, StillBeingWritten
from tierctl.engine.storage.room import require_room
from tierctl.engine.storage.transfer import RateLimiter
from tierctl.errors import SaveFailed, TierError
from tierctl.tiers import layout
from tierctl.tiers.driver import Stream
from tierctl.tiers.drivers.posix import PosixDriver
from tierctl.tiers.format.manifest import File, Manifest, Record
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.log import ignoring
from tierctl.tiers.util.threads import pipeline, spawn

_FILES_AT_ONCE = 4
_HEADROOM = 1.1
"""Without a `size`, a folder's size is estimated as the last one's times this factor."""


class FolderSaver:
    """Provides the folders of `save_dir`, and commits them."""

    def __init__(self, committer: Committer, pool: Pool | None) -> None:
        self._committer = committer
        self._run, self._group = committer.run, committer.group
        self._pool = pool
        self._last_size: int | None = None
        """How many bytes a node wrote in the last save."""

    @contextmanager
    def saving(
        self, request: SaveRequest, size: int | None, on_commit: Callable[[Future[CommitResult]], object]
    ) -> Iterator[Path]:
        """Yields the folder. When the block ends, starts the commit and passes it to `on_commit`."""
        group = self._group

        def largest_node(used: list[int]) -> int:
            return max(sum(used[rank] for rank in node) for node in group.nodes)

        memory_used = group.collective(request.call, memory_in_use, largest_node)
        if size is None and self._last_size is not None:
            size = int(_HEADROOM * self._last_size)
        scratch = ScratchDir(self._run, group)
        check_room = partial(self._require_room, request.step, size, memory_used)
        scratch.open(request.call, list(self._run.tiers.values()), check_room)
        try:
            with group.working(request.call), group.in_callers_code():
                yield scratch.path
            group.collective(request.call)
            folder = self._own_files(request, scratch)
        except BaseException:
            self._last_size = self._last_size and 2 * self._last_size  # The block may have run out of room.
            scratch.close()
            raise

        def commit() -> CommitResult:
            try:
                return self._committer.commit(request, partial(self._stage, request, scratch, folder))
            finally:
                scratch.close()

        on_commit(spawn(commit, daemon=False))

    def _require_room(self, step: int, size: int | None, memory_used: int, tier: Tier) -> None:
        """Raises unless the folder fits. Without a `size`, the memory tier must fit all `memory_used`."""
        if tier.driver.in_memory and self._pool:
            size = memory_used if size is None else size
            while (residents := residents_of(tier)) and self._pool.room(size) < size:
                self._committer.mover.evict(residents, step)
            self._pool.require_room(step, size)
            return
        if (listing := self._run.listing(tier.name)).error:
            raise listing.error
        writers = 1 if tier.driver.per_node else self._group.node_count
        require_room(self._run.policy.tier(tier.name), listing, step, (size or 0) * writers)

    def _own_files(self, request: SaveRequest, scratch: ScratchDir) -> Folder:
        """The files that this rank commits: what its node wrote, or an even share of a shared folder."""
        group, path = self._group, str(scratch.path)
        folder = Folder(path, (), ())

        def scan() -> list[tuple[str, int]]:
            nonlocal folder
            if not scratch.is_owner:
                return []
            with _refusing_late_writes():
                folder = Folder.scan(path)
            return [(file.name, file.size) for file in folder.files]

        def divide(scans: list[list[tuple[str, int]]]) -> dict[str, Any]:
            if not any(scans):
                raise SaveFailed(f"nothing was written to the folder of step {request.step}")
            if scratch.is_per_node:
                return {"size": max(sum(size for _, size in files) for files in scans)}
            sizes = dict(scans[0])
            nodes = list(zip(sizes, split_evenly(list(sizes.values()), group.node_count), strict=True))
            return {"size": sum(sizes.values()) // group.node_count, "nodes": nodes}

        if division := group.collective(request.call, scan, divide, leaders=True):
            self._last_size = division["size"]
        if scratch.is_per_node or not division:
            return folder
        with group.working(request.call), _refusing_late_writes():
            own = Folder.scan(path, [name for name, node in division["nodes"] if node == group.node])
        return Folder(path, own.files, folder.empty_folders)

    def _stage(self, request: SaveRequest, scratch: ScratchDir, folder: Folder) -> StagedPart:
        """Takes the checksums of this rank's files, and leaves out those that another node commits."""
        with _refusing_late_writes():
            files = list(pipeline(folder.checksummed, folder.files, _FILES_AT_ONCE))
        if scratch.is_per_node and self._group.node_count > 1:
            digests = {file.name: [file.size, hash(tuple(file.checksums))] for file in files}
            owners = self._group.collective(request.call, lambda: digests, _choose_owners, leaders=True) or {}
            others = {name for name, owner in owners.items() if owner != self._group.rank}
            members = tuple(m for m, file in zip(folder.files, files, strict=True) if file.name not in others)
            folder = Folder(folder.path, members, folder.empty_folders)
            files = [file for file in files if file.name not in others]
        tiers = list(self._run.tiers.values())
        tiers = tiers[tiers.index(scratch.tier) :] if scratch.tier else tiers
        return _FolderPart(folder, files, scratch.tier, [t for t in tiers if self._can_hold(t, scratch)])

    def _can_hold(self, tier: Tier, scratch: ScratchDir) -> bool:
        """Whether the folder may be committed to the tier.

        The memory tier takes only a folder that was written there, and only while it is within its capacity.
        """
        if not tier.driver.in_memory:
            return True
        with ignoring(TierError, doing=f'measuring the room on tier "{tier.name}"'):
            return tier is scratch.tier and self._pool is not None and self._pool.room(0) >= 0
        return False


@dataclass
class _FolderPart(StagedPart):
    """The files that one rank commits. On the scratch folder's own tier they are linked, and not copied."""

    kind = "files"
    folder: Folder
    checksummed: list[File]
    scratch_tier: Tier | None
    usable_tiers: Sequence[Tier]

    def __post_init__(self) -> None:
        self.size = self.folder.size

    def can_commit_to(self, tier: Tier) -> bool:
        return tier in self.usable_tiers

    def write(
        self, writer: CopyWriter, checkpoint: Manifest, part: int, limiter: RateLimiter
    ) -> tuple[Record, Counter[str]]:
        files = writer.files

        def write_one(member: Member) -> int:
            name, driver = f"{layout.FILES}/{member.name}", files.tier.driver
            may_link = files.tier is self.scratch_tier and files.names(name, member.size) == (name,)
            if may_link and isinstance(driver, PosixDriver) and self.folder.is_only_link(member):
                source, target = os.path.join(self.folder.path, member.name), files.path(name)
                if files.tier.watchdog.call(partial(driver.adopt, source, target), member.size):
                    return member.size
            return files.write(name, Stream(limiter(self.folder.blocks(member)), member.size))

        with _refusing_late_writes():
            stored = sum(pipeline(write_one, self.folder.files, _FILES_AT_ONCE))
            self.folder.require_same_bytes()
        empty = [f"{layout.FILES}/{name}" for name in self.folder.empty_folders]
        return Record(files=self.checksummed, empty_folders=empty), Counter(rest=stored)


@contextmanager
def _refusing_late_writes() -> Iterator[None]:
    """Raises SaveFailed, with the same advice at every stage, if a file changes after `save_dir`'s block."""
    try:
        yield
    except StillBeingWritten as error:
        raise SaveFailed(f"{error.sign}; finish writing within the block of save_dir") from None


def _choose_owners(digests: list[dict[str, list[int]]]) -> dict[str, int]:
    """For each file that several nodes wrote, the rank that commits it. Raises if their files differ."""
    first_writer: dict[str, int] = {}
    owners = {}
    for rank, files in enumerate(digests):
        for name, digest in files.items():
            if (first := first_writer.setdefault(name, rank)) == rank:
                continue
            if digest != digests[first][name]:
                raise SaveFailed(
                    f"the nodes of ranks {first} and {rank} each wrote a different {name.partition('/')[2]}; "
                    "put the rank into its name"
                )
            owners[name] = first
    return owners
