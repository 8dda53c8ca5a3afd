"""Puts a checkpoint's verified files into a scratch folder that every rank sees."""

import os
from contextlib import suppress
from functools import partial
from pathlib import Path

from tierctl.engine.distributed.group import RankGroup
from tierctl.engine.distributed.scratch_dir import Scratch
from tierctl.engine.memory.pool import Pool
from tierctl.engine.storage.directory import Folder, write_file
from tierctl.engine.storage.reader import Reader
from tierctl.engine.storage.run import Run
from tierctl.errors import Error, Full, TierError, UsageError
from tierctl.policies.planning.planner import no_room, room_on
from tierctl.tiers.format.manifest import File, Manifest
from tierctl.tiers.inventory import Inventory
from tierctl.tiers.tier import Tier

_SMALLEST_LINK = 16 << 20
"""Smaller files are copied, since code may rewrite one in place, as it does a "latest" file."""


class FolderRestorer:
    def __init__(self, run: Run, ranks: RankGroup, pool: Pool | None) -> None:
        self.scratch = Scratch(run, ranks)
        self._run = run
        self._ranks = ranks
        self._pool = pool

    def fill(self, reader: Reader, what: str) -> None:
        """Every rank calls it, for each checkpoint that is tried."""
        checkpoint, tiers = reader.checkpoint, list(self._run.tiers.values())
        if checkpoint.kind != "files":
            raise UsageError(f"step {checkpoint.step} is a saved state, and no folder; call restore")
        if len(self._ranks.nodes) > 1:  # There, the files are needed once and not on each node.
            tiers.sort(key=lambda tier: tier.driver.per_node)
        self.scratch.close()
        try:
            self.scratch.open(what, tiers, partial(self._require_room, checkpoint))
        except TierError as error:  # Which an older checkpoint would not mend.
            raise Error(str(error)) from None
        self._ranks.collective(what, partial(self._write_parts, reader))

    def _require_room(self, checkpoint: Manifest, tier: Tier) -> None:
        if (listing := self._run.listing(tier.name)).error:
            raise listing.error
        copy, settings = listing.copies.get(checkpoint.id), self._run.policy.tier(tier.name)
        if copy and not (copy.compression or copy.is_share):
            return
        if tier.driver.in_memory and self._pool:
            room = self._pool.room(checkpoint.bytes)
        else:
            room = room_on(settings, Inventory({tier.name: listing}))
        if room < checkpoint.bytes:
            raise Full(no_room(settings, checkpoint.step, checkpoint.bytes, max(0, room)))

    def _write_parts(self, reader: Reader) -> None:
        ranks, count, root = self._ranks, len(reader.checkpoint.parts), self.scratch.path.parent
        parts = range(count if ranks.leads_node else 0)
        try:
            for part in parts:
                if self.scratch.is_per_node or part * len(ranks.nodes) // count == ranks.node:
                    record = reader.record(part)
                    for name in record.empty_folders:
                        (root / name).mkdir(parents=True, exist_ok=True)
                    for file in record.files:
                        if not self._link(reader, file, root):
                            write_file(reader, file, root / file.name)
        except OSError as error:
            raise Error(f"cannot write to {self.scratch.path}: {error.strerror or error}") from error

    def _link(self, reader: Reader, file: File, root: Path) -> bool:
        """To the tier's own copy of the file, if it has a good one."""
        tier, path = self.scratch.tier, root / file.name
        if tier is None or file.size < _SMALLEST_LINK:
            return False
        with suppress(OSError, Error):
            path.parent.mkdir(parents=True, exist_ok=True)
            os.link(tier.locate(f"{reader.checkpoint.id}/{file.name}"), path, follow_symlinks=False)
            folder = Folder.scan(str(root), [file.name])
            found = folder.checksummed(folder.files[0])
            if (found.size, found.checksums) == (file.size, file.checksums):
                reader.served[tier.name] += file.size
                return True
        path.unlink(missing_ok=True)
        return False
