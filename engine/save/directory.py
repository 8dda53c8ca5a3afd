"""Makes a checkpoint of what all ranks have written into a scratch folder."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from tierctl.engine.distributed.group import RankGroup
from tierctl.engine.distributed.scratch_dir import Scratch
from tierctl.engine.memory.pool import Pool
from tierctl.engine.memory.slots import residents_of
from tierctl.engine.mover.node import Node
from tierctl.engine.save.commit import CommitResult, Committer
from tierctl.engine.save.request import SaveRequest
from tierctl.engine.save.staged_part import StagedPart
from tierctl.engine.state.devices.gpu import memory_in_use
from tierctl.engine.state.shards.boxes import spread
from tierctl.engine.storage.directory import Folder, Member, StillBeingWritten
from tierctl.engine.storage.run import Run
from tierctl.engine.storage.transfer import RateLimiter
from tierctl.errors import Full, SaveFailed, TierError
from tierctl.policies.planning.planner import no_room, room_on
from tierctl.tiers import layout
from tierctl.tiers.copy_files import CopyFiles
from tierctl.tiers.driver import Stream
from tierctl.tiers.drivers.posix import PosixDriver
from tierctl.tiers.format.manifest import File, Record
from tierctl.tiers.inventory import Inventory
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.threads import pipeline, spawn

_FILES_AT_ONCE = 4
_HEADROOM = 1.1


@contextmanager
def _expecting_no_writer() -> Iterator[None]:
    """A late write is the same failure, whichever step of the save comes upon it."""
    try:
        yield
    except StillBeingWritten as error:
        raise SaveFailed(f"{error.sign}; finish writing within the block of save_dir") from None


class FolderPart(StagedPart):
    """The files of the scratch folder that one rank answers for. On its tier they need only a link."""

    kind = "files"

    def __init__(
        self, folder: Folder, files: Sequence[File], home: Tier | None, tiers: Sequence[Tier]
    ) -> None:
        self.size = folder.size
        self._folder = folder
        self._files = list(files)
        self._home = home
        self._tiers = tiers

    def can_commit_to(self, tier: Tier) -> bool:
        return tier in self._tiers

    def write(self, files: CopyFiles, part: int, limiter: RateLimiter) -> tuple[Record, int]:
        def write_one(member: Member) -> int:
            name, driver = f"{layout.FILES}/{member.name}", files.tier.driver
            is_plain = files.tier is self._home and files.names(name, member.size) == (name,)
            if is_plain and isinstance(driver, PosixDriver) and self._folder.has_alone(member):
                source, target = os.path.join(self._folder.path, member.name), files.path(name)
                if files.tier.watchdog.call(partial(driver.adopt, source, target), member.size):
                    return member.size
            return files.write(name, Stream(limiter(self._folder.blocks(member)), member.size))

        with _expecting_no_writer():
            stored = sum(pipeline(write_one, self._folder.files, _FILES_AT_ONCE))
            self._folder.require_same_bytes()
        empty = [f"{layout.FILES}/{name}" for name in self._folder.empty_folders]
        return Record(files=self._files, empty_folders=empty), stored


class FolderSaver:
    def __init__(
        self, run: Run, ranks: RankGroup, node: Node, committer: Committer, pool: Pool | None
    ) -> None:
        self._run = run
        self._ranks = ranks
        self._node = node
        self._committer = committer
        self._pool = pool
        self._last_size: int | None = None

    @contextmanager
    def saving(
        self, facts: SaveRequest, size: int | None, on_commit: Callable[[Future[CommitResult]], object]
    ) -> Iterator[Path]:
        ranks, scratch = self._ranks, Scratch(self._run, self._ranks)
        guess = ranks.collective(
            facts.call, memory_in_use, lambda each: max(sum(each[r] for r in n) for n in ranks.nodes)
        )
        known = size if size is not None else self._last_size and int(_HEADROOM * self._last_size)
        scratch.open(
            facts.call, [*self._run.tiers.values()], partial(self._require_room, facts.step, known, guess)
        )
        try:
            with ranks.working(facts.call), ranks.in_callers_code():
                yield scratch.path
            ranks.collective(facts.call)
            folder = self._own_files(facts, scratch)
        except BaseException:
            self._last_size = self._last_size and 2 * self._last_size  # It may have run out of room.
            scratch.close()
            raise

        def commit() -> CommitResult:
            try:
                return self._committer.commit(facts, partial(self._capture, facts, scratch, folder))
            finally:
                scratch.close()

        on_commit(spawn(commit, daemon=False))

    def _require_room(self, step: int, known: int | None, guess: int, tier: Tier) -> None:
        """Until a size is known, memory is used only if it could take all that the node's ranks have."""
        if tier.driver.in_memory and self._pool:
            size = guess if known is None else known
            while (residents := residents_of(tier)) and self._pool.room(size) < size:
                self._node.evict(residents, step)
            room = self._pool.room(size)
        else:
            size, settings = known or 0, self._run.policy.tier(tier.name)
            size *= 1 if tier.driver.per_node else len(self._ranks.nodes)
            if (listing := self._run.listing(tier.name)).error:
                raise listing.error
            room = room_on(settings, Inventory({tier.name: listing}))
        if room < size:
            raise Full(no_room(self._run.policy.tier(tier.name), step, size, max(0, room)))

    def _own_files(self, facts: SaveRequest, scratch: Scratch) -> Folder:
        """What this node wrote; or in a folder that all see, a fair share of what all did."""
        ranks, path = self._ranks, str(scratch.path)
        found = [Folder(path, (), ())]

        def scan() -> list[Any] | None:
            if not scratch.is_keeper:
                return None
            with _expecting_no_writer():
                found[0] = Folder.scan(path)
            return [[file.name, file.size] for file in found[0].files]

        def divide(results: list[Any]) -> dict[str, Any]:
            lists = [files for files in results if files is not None]
            if not any(lists):
                raise SaveFailed(f"nothing was written to the folder of step {facts.step}")
            sizes = [sum(size for _, size in files) for files in lists]
            if scratch.is_per_node:
                return {"size": max(sizes)}
            turns = spread([size for _, size in lists[0]], len(ranks.nodes))
            return {
                "size": sizes[0] // len(ranks.nodes),
                "turns": [[f[0], t] for f, t in zip(lists[0], turns, strict=True)],
            }

        if shares := ranks.collective(facts.call, scan, divide, leaders=True):
            self._last_size = shares["size"]
        if not (shares and "turns" in shares):
            return found[0]
        with ranks.working(facts.call), _expecting_no_writer():
            mine = Folder.scan(path, [name for name, turn in shares["turns"] if turn == ranks.node])
        return Folder(path, mine.files, found[0].empty_folders)

    def _capture(self, facts: SaveRequest, scratch: Scratch, folder: Folder) -> FolderPart:
        with _expecting_no_writer():
            files = list(pipeline(folder.checksummed, folder.files, _FILES_AT_ONCE))
        if scratch.is_per_node and len(self._ranks.nodes) > 1:
            digests = {file.name: [file.size, hash(tuple(file.checksums))] for file in files}
            owners = self._ranks.collective(facts.call, lambda: digests, _first_writers, leaders=True) or {}
            mine = [owners.get(file.name, self._ranks.rank) == self._ranks.rank for file in files]
            files = [file for file, is_mine in zip(files, mine, strict=True) if is_mine]
            members = tuple(member for member, is_mine in zip(folder.files, mine, strict=True) if is_mine)
            folder = Folder(folder.path, members, folder.empty_folders)
        tiers = list(self._run.tiers.values())
        tiers = tiers[tiers.index(scratch.tier) :] if scratch.tier else tiers
        return FolderPart(folder, files, scratch.tier, [t for t in tiers if self._may_stay_on(t, scratch)])

    def _may_stay_on(self, tier: Tier, scratch: Scratch) -> bool:
        """A folder that has outgrown the memory tier's capacity leaves it at once."""
        if not tier.driver.in_memory:
            return True
        with suppress(TierError):
            return tier is scratch.tier and self._pool is not None and self._pool.room(0) >= 0
        return False


def _first_writers(results: list[dict[str, list[int]]]) -> dict[str, int]:
    """For each file that several nodes have, the rank whose copy counts."""
    writers = defaultdict(list)
    for rank, files in enumerate(results):
        for name in files:
            writers[name].append(rank)
    for name, (first, *others) in writers.items():
        for other in (other for other in others if results[other][name] != results[first][name]):
            raise SaveFailed(
                f"the nodes of ranks {first} and {other} each wrote a different {name.partition('/')[2]}; "
                "put the rank into its name"
            )
    return {name: ranks[0] for name, ranks in writers.items() if len(ranks) > 1}
