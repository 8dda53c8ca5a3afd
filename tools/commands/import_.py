"""tierctl import"""

from datetime import datetime, timezone
from functools import partial
from typing import Annotated

import typer

from tierctl.engine.operations.import_ import Settings, in_step_order, ingest
from tierctl.engine.storage.events import sentence
from tierctl.policies.config.units import parse_pause
from tierctl.tools import changes, options, render


def command(
    context: typer.Context,
    folders: Annotated[list[str], typer.Argument(metavar="DIR...", help="One checkpoint each.")],
    step: Annotated[
        int | None, options.whole("--step", least=0, help="Default: from the folder's name.")
    ] = None,
    time: Annotated[
        str | None, typer.Option(metavar="ISO", help="Default: when its newest file was written.")
    ] = None,
    metric: Annotated[list[str] | None, typer.Option(metavar="NAME=NUMBER", help="May be repeated.")] = None,
    settle: Annotated[
        str, typer.Option(metavar="DURATION", help="How long a folder must have been left alone.")
    ] = "2s",
    force: Annotated[
        bool,
        typer.Option("--force", help="Although it was pruned or abandoned, or a job may have died unseen."),
    ] = False,
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    """Take in any tool's checkpoint folders, in step order, as opaque files.

    They go to the home tier, and are left as they are. Nothing is deleted, and a second import of
    the same folder does nothing.
    """
    run = options.run_of(context)
    settings = Settings(
        time=options.if_given("--time", time, partial(options.moment, zone=run.policy.zone)),
        metrics=options.metrics(metric or []),
        settle=options.parsed("--settle", settle, parse_pause),
        force=force,
    )
    if settings.time and settings.time > datetime.now(timezone.utc):
        render.warning(f"--time {time} lies in the future, and the keep rules will count back from it")
    ordered = in_step_order([str(options.parsed("DIR", text, options.path)) for text in folders], step)
    with changes.operating(run, dry_run=dry_run, quiet=as_json) as operator:
        skipped = ingest(operator, ordered, settings)
    for event in [] if as_json else skipped:
        render.line(sentence(event, dry_run))
    changes.conclude(operator, as_json, skipped=list(map(changes.event_as_data, skipped)))
