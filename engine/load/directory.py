"""Implements `restore_dir`: puts a checkpoint's verified files into a scratch folder that all ranks see."""

import os
from functools import partial
from pathlib import Path

from tierctl.engine.distributed.group import RankGroup
from tierctl.engine.distributed.scratch_dir import ScratchDir
from tierctl.engine.memory.pool import Pool
from tierctl.engine.storage.directory import Folder
from tierctl.engine.storage.output_file import write_file
from tierctl.engine.storage.reader import Reader
from tierctl.engine.storage.room import require_room
from tierctl.engine.storage.run import Run
from tierctl.errors import Error, TierError, UsageError
from tierctl.tiers.format.manifest import File, Manifest
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.log import ignoring

_SMALLEST_LINK = 16 << 20
"""Smaller files are copied, since a caller may rewrite one in place, such as a file named "latest"."""


class FolderRestorer:
    """Fills the folder of one `restore_dir`. The caller closes `scratch` afterwards."""

    def __init__(self, run: Run, group: RankGroup, pool: Pool | None) -> None:
        self.scratch = ScratchDir(run, group)
        self._run = run
        self._group = group
        self._pool = pool

    def fill(self, call: str, reader: Reader) -> None:
        """Writes the checkpoint's files. Every rank calls it, for each checkpoint that is tried."""
        checkpoint = reader.checkpoint
        tiers = list(self._run.tiers.values())
        if checkpoint.kind != "files":
            raise UsageError(f"step {checkpoint.step} is a saved state, not a folder; call restore")
        if self._group.node_count > 1:  # Shared tiers come first, where one folder serves all nodes.
            tiers.sort(key=lambda tier: tier.driver.per_node)
        self.scratch.close()
        try:
            self.scratch.open(call, tiers, partial(self._require_room, checkpoint))
        except TierError as error:  # A plain Error stops the loader from trying an older checkpoint.
            raise Error(str(error)) from None
        self._group.collective(call, partial(self._write_parts, reader))

    def _require_room(self, checkpoint: Manifest, tier: Tier) -> None:
        if (listing := self._run.listing(tier.name)).error:
            raise listing.error
        copy = listing.copies.get(checkpoint.id)
        if copy and not (copy.compression or copy.is_share):  # Its large files can be linked.
            return
        if tier.driver.in_memory and self._pool:
            self._pool.require_room(checkpoint.step, checkpoint.bytes)
        else:
            require_room(self._run.policy.tier(tier.name), listing, checkpoint.step, checkpoint.bytes)

    def _write_parts(self, reader: Reader) -> None:
        """Each node's leader writes all parts to a per-node folder, or its share of them to a shared one."""
        group, root = self._group, self.scratch.path.parent
        count = len(reader.checkpoint.parts)
        try:
            for part in range(count if group.leads_node else 0):
                if self.scratch.is_per_node or part * group.node_count // count == group.node:
                    record = reader.record(part)
                    for name in record.empty_folders:
                        (root / name).mkdir(parents=True, exist_ok=True)
                    for file in record.files:
                        if not self._link(reader, file, root):
                            write_file(reader, file, root / file.name)
        except OSError as error:
            raise Error(f"cannot write to {self.scratch.path}: {error.strerror or error}") from error

    def _link(self, reader: Reader, file: File, root: Path) -> bool:
        """Hard-links the file from the scratch folder's tier. Returns False if it must be copied instead."""
        tier, path = self.scratch.tier, root / file.name
        if tier is None or file.size < _SMALLEST_LINK:
            return False
        with ignoring(OSError, Error, doing="linking a file, which is copied instead"):
            path.parent.mkdir(parents=True, exist_ok=True)
            os.link(tier.locate(f"{reader.checkpoint.id}/{file.name}"), path, follow_symlinks=False)
            folder = Folder.scan(str(root), [file.name])
            found = folder.checksummed(folder.files[0])
            if (found.size, found.checksums) == (file.size, file.checksums):
                reader.served[tier.name] += file.size
                return True
        path.unlink(missing_ok=True)
        return False
