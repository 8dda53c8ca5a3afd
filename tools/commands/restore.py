"""The command `tierctl restore`."""

from pathlib import Path
from typing import Annotated

import typer

from tierctl.engine.operations.extract import extract, read_checkpoint, require_empty
from tierctl.engine.storage.reader import Reader
from tierctl.engine.storage.thaw import warn_if_frozen
from tierctl.policies.config.units import format_size
from tierctl.policies.planning.lineage import LATEST
from tierctl.tools import options, progress, render


def command(
    ctx: typer.Context,
    folder: Annotated[Path, options.folder("--to", "A new or empty folder.")],
    checkpoint: options.Checkpoint = LATEST,
    source: options.From = None,
    wait: options.Wait = False,
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    """Write a checkpoint's verified files to a folder.

    Damaged bytes are read from another tier. If "latest" cannot be read at all, an older checkpoint is
    used, with a warning. A training job does not need this command: it calls Checkpointer.restore.

    Examples:
      tierctl restore --to latest
      tierctl restore 500 --from lustre --to step-500
    """
    run = options.run_of(ctx)
    require_empty(folder)

    def write(reader: Reader) -> tuple[int, bool]:
        if not dry_run:
            extract(reader, folder, meter)
        needs_thaw = dry_run and warn_if_frozen(reader.checkpoint, reader.tiers, run.list_tiers())
        return reader.checkpoint.bytes, needs_thaw

    with progress.meter() as meter:
        restored, result = read_checkpoint(run, checkpoint, source, write, wait=wait, dry_run=dry_run)
    size, needs_thaw = result
    if as_json:
        origin = {"id": restored.id, "step": restored.step, "tier": restored.tier, "bytes": size}
        render.as_json(origin | {"to": str(folder), "dry_run": dry_run, "needs_thaw": needs_thaw})
    else:
        verb = "would restore" if dry_run else "restored"
        render.line(f"{verb} {restored.id} from {restored.tier} to {folder} ({format_size(size)})")
