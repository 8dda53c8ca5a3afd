"""tierctl restore"""

from pathlib import Path
from typing import Annotated

import typer

from tierctl.engine.operations.extract import extract, require_empty
from tierctl.engine.reader import Reader
from tierctl.engine.resume import Restored, resume
from tierctl.engine.thawing import once_thawed, warn_if_frozen
from tierctl.policies.lineage import LATEST
from tierctl.policies.units import format_size
from tierctl.tiers.manifest import Manifest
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

        def attempt() -> tuple[bool, Restored, Manifest]:
            inventory = run.survey()

            def use(reader: Reader) -> bool:
                if dry_run:
                    return warn_if_frozen(reader.checkpoint, reader.tiers, inventory)
                extract(reader, folder, meter)
                return False

            return resume(run, inventory, checkpoint, use, source, can_wait=True)

        needs_thaw, restored, manifest = once_thawed(attempt, wait=wait)
    if as_json:
        facts = {"id": restored.id, "step": restored.step, "tier": restored.tier, "bytes": manifest.bytes}
        render.as_json(facts | {"to": str(folder), "dry_run": dry_run, "needs_thaw": needs_thaw})
    else:
        verb = "would restore" if dry_run else "restored"
        render.line(f"{verb} {restored.id} from {restored.tier} to {folder} ({format_size(manifest.bytes)})")
