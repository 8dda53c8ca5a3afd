"""tierctl restore"""

from pathlib import Path
from typing import Annotated

import typer

from tierctl.engine.distributed.group import RankGroup
from tierctl.engine.load.candidates import LoadOptions
from tierctl.engine.load.loader import Target, load
from tierctl.engine.operations.extract import extract, require_empty
from tierctl.engine.storage.reader import Reader
from tierctl.engine.storage.thaw import once_thawed, warn_if_frozen
from tierctl.policies.config.units import format_size
from tierctl.policies.planning.lineage import LATEST
from tierctl.tools import options, progress, render


def command(
    context: typer.Context,
    folder: Annotated[Path, options.folder("--to", "A new or empty folder.")],
    checkpoint: options.Checkpoint = LATEST,
    source: options.From = None,
    wait: options.Wait = False,
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    """Write a checkpoint's verified files to a folder.

    Bad bytes come from another tier. If "latest" cannot be read at all, an older checkpoint is
    used, with a warning.
    """
    run = options.run_of(context)
    require_empty(folder)
    with progress.meter() as meter:

        def use(reader: Reader) -> tuple[bool, int]:
            if not dry_run:
                extract(reader, folder, meter)
            needs_thaw = dry_run and warn_if_frozen(reader.checkpoint, reader.tiers, run.list_tiers())
            return needs_thaw, reader.checkpoint.bytes

        choices = LoadOptions(tier=source, prefers_thaw=True)
        result = once_thawed(lambda: load(run, RankGroup(), checkpoint, Target(use), choices), wait=wait)
    result.log_warnings()
    restored, (needs_thaw, size) = result.restored, result.value
    if as_json:
        facts = {"id": restored.id, "step": restored.step, "tier": restored.tier, "bytes": size}
        render.as_json(facts | {"to": str(folder), "dry_run": dry_run, "needs_thaw": needs_thaw})
    else:
        verb = "would restore" if dry_run else "restored"
        render.line(f"{verb} {restored.id} from {restored.tier} to {folder} ({format_size(size)})")
