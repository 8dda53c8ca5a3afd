"""The command `tierctl import`."""

from datetime import datetime, timezone
from functools import partial
from typing import Annotated

import typer

from tierctl.engine.operations.import_ import ImportSettings, import_folders, in_step_order
from tierctl.engine.storage.log_lines import sentence
from tierctl.policies.config.units import parse_pause
from tierctl.tools import changes, options, render

_PATHS = "Folders or files. Each is one checkpoint."
_TIME = "The checkpoint's time. Default: when its newest file was written."
_METRIC = "A metric of the checkpoint. Repeatable."
_QUIET = "Import a folder only once it has not changed for this long."
_FORCE = "Import even if the folder was pruned or abandoned, or a job may be running on another node."


def command(
    ctx: typer.Context,
    folders: Annotated[list[str], typer.Argument(metavar="PATH...", help=_PATHS)],
    step: Annotated[int | None, options.non_negative("--step", "Default: from its name.")] = None,
    time: Annotated[str | None, typer.Option(metavar="ISO", help=_TIME)] = None,
    metric: Annotated[list[str] | None, typer.Option(metavar="NAME=NUMBER", help=_METRIC)] = None,
    quiet_time: Annotated[str, typer.Option("--settle", metavar="DURATION", help=_QUIET)] = "2s",
    force: Annotated[bool, typer.Option("--force", help=_FORCE)] = False,
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    """Add other tools' checkpoints to the run.

    It copies the folders or files to the home tier in step order, and does not change them. It deletes
    nothing, and a second import of the same one does nothing.

    Examples:
      tierctl import out/checkpoint-*
      tierctl import out/final --step 2000 --metric val_loss=1.79
    """
    run = options.run_of(ctx)
    parse_time = partial(options.parse_time, zone=run.policy.zone)
    settings = ImportSettings(
        time=None if time is None else options.parsed("--time", time, parse_time),
        metrics=options.parse_metrics(metric or []),
        quiet_time=options.parsed("--settle", quiet_time, parse_pause),
        force=force,
    )
    if settings.time and settings.time > datetime.now(timezone.utc):
        render.warning(f"--time {time} is in the future, and the keep rules will count back from it")
    ordered = in_step_order([options.parsed("PATH", text, options.parse_path) for text in folders], step)
    with changes.tracking(run, dry_run=dry_run, quiet=as_json) as context:
        skipped = import_folders(context, ordered, settings)
    for event in [] if as_json else skipped:
        render.line(sentence(event, dry_run))
    changes.finish(context, as_json, skipped=list(map(changes.event_as_data, skipped)))
