"""What a checkpoint holds and where it came from, read without torch and without its tensors."""

from typing import Any

from tierctl.engine.reader import Reader
from tierctl.engine.run import Run
from tierctl.policies.lineage import line_through
from tierctl.tiers import layout
from tierctl.tiers.inventory import Inventory
from tierctl.tiers.manifest import Manifest
from tierctl.tiers.marks import Start

Rows = list[dict[str, Any]]


def contents(run: Run, inventory: Inventory, checkpoint: Manifest) -> tuple[Rows, Rows]:
    """The files and the tensors. A tensor that is tied to another is stored, and listed, once."""
    files, tensors = [], []
    with Reader(checkpoint, run.sources(inventory, checkpoint)) as reader:
        for record in reader.records():
            for file in record.files:
                files.append({"name": file.name.removeprefix(f"{layout.FILES}/"), "bytes": file.size})
            for entry in record.state["tensors"] if record.state else ():
                if isinstance(entry, list):
                    tensors.append(dict(zip(("name", "dtype", "shape"), entry, strict=False)))
    return files, tensors


def history(inventory: Inventory, checkpoint: Manifest) -> Rows:
    """The generations on its line, oldest first, each with its last step there if that is still known."""
    starts = {start.generation: start for start in inventory.marks.of(Start)}
    steps = {other.position: other.step for other in inventory.checkpoints.values()}
    return [
        {
            "generation": position.generation.number,
            "by": start.by if (start := starts.get(position.generation)) else None,
            "node": start.node if start else None,
            "step": steps.get(position),
        }
        for position in line_through(checkpoint)
    ]
