"""Writes a folder for torch.distributed.checkpoint (DCP), through torch's own planner and writer.

That writer holds all of a file's tensors in memory until the file is complete. So each batch is passed to it
as if it were one rank's state, and becomes one file.
"""

import gc
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from tierctl.engine.operations.export.items import Item, batches, fetch
from tierctl.engine.operations.export.leaves import Leaf, dotted
from tierctl.engine.operations.export.source import Source
from tierctl.engine.storage.transfer import Progress

_SAVE_LEAVES_CYCLES = torch.__version__ < "2.13"
"""Whether `torch.save` leaves reference cycles that hold the tensors. It does in 2.6, but not in 2.13."""


def file_names(items: Sequence[Item]) -> list[str]:
    return [*(f"__{number}_0.distcp" for number in range(len(batches(items)) or 1)), ".metadata"]


def write(
    source: Source,
    items: Sequence[Item],
    values: Sequence[Leaf],
    folder: Path,
    progress: Progress,
    *,
    bare: bool,
) -> None:
    """Writes the tensors `items` and the other `values`. With `bare`, names lose their wrapper prefixes."""
    # DCP takes seconds to import, and an export of safetensors does not need it.
    from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
    from torch.distributed.checkpoint.filesystem import FileSystemWriter
    from torch.distributed.checkpoint.planner import SavePlan

    def planner_of(state: dict[str, Any]) -> DefaultSavePlanner:
        planner = DefaultSavePlanner(flatten_state_dict=False)
        planner.set_up_planner(state, is_coordinator=True)
        return planner

    def path_of(leaf: Leaf) -> tuple[str | int, ...]:
        return leaf.bare if bare else leaf.saved

    def state_of(number: int, tensors: list[torch.Tensor]) -> dict[str, Any]:
        named = {item.name: tensor for item, tensor in zip(groups[number], tensors, strict=True)}
        return named if number else named | others

    def plan_of(number: int) -> SavePlan:
        placeholders = [torch.empty(i.stored.shape, dtype=i.dtype, device="meta") for i in groups[number]]
        return planner_of(state_of(number, placeholders)).create_local_plan()

    def write_file(number: int, plan: SavePlan) -> Any:
        if _SAVE_LEAVES_CYCLES:
            gc.collect()
        planner = planner_of(state_of(number, fetch(source, groups[number])))
        try:
            written = writer.write_data(plan, planner).wait()
        except RuntimeError as error:  # `torch.save` hides a full disk behind an error of its own.
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise
        progress(sum(item.size for item in groups[number]))
        return written

    groups = batches(items) or [[]]
    others = {dotted(path_of(leaf)): source.value(leaf.node, dotted(leaf.saved)) for leaf in values}
    plans, metadata = planner_of({}).create_global_plan(list(map(plan_of, range(len(groups)))))
    leaves = [*(item.leaf for item in items), *values]
    metadata.planner_data = {dotted(path): path for path in map(path_of, leaves)}
    writer = FileSystemWriter(folder, sync_files=True, per_thread_copy_ahead=0)
    writer.set_up_storage_writer(is_coordinator=True)
    plans = writer.prepare_global_plan(plans)
    writer.finish(metadata, [write_file(number, plan) for number, plan in enumerate(plans)])
