"""Makes the files of the played ranks from those of rank 0."""

import json
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from tierctl.tiers import layout

_PART = 987654321
_MAX_LINKS = 50_000
"""ext4 allows 65,000 links to one file."""


class Parts:
    """The parts of a checkpoint. Each has rank 0's values, and the first `readable` have their own record."""

    def __init__(self, folder: Path, readable: int) -> None:
        """`folder` has part 0."""
        self._folder = folder
        record = json.loads((folder / layout.record_name(0)).read_bytes())
        record["files"][0]["name"] = "TENSORS"
        for sharding in record["state"]["shardings"]:
            sharding[3][0] = _PART
        for entry in record["state"]["spread"]:
            entry[1] = _PART
        template = json.dumps(record, separators=(",", ":")).encode()
        self.records = [
            template.replace(b"TENSORS", layout.tensors_name(part).encode()).replace(
                b"%d" % _PART, b"%d" % part
            )
            for part in range(readable)
        ]

    def write(self, folder: Path, parts: Iterable[int]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for name in (layout.tensors_name, layout.record_name):
            source, links = "", _MAX_LINKS
            for part in parts:
                path = f"{folder}/{name(part)}"
                if name is layout.record_name and part < len(self.records):
                    Path(path).write_bytes(self.records[part])
                elif links < _MAX_LINKS:
                    os.link(source, path)
                    links += 1
                else:
                    source, links = shutil.copyfile(f"{self._folder}/{name(0)}", path), 1
