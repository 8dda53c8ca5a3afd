"""The command `tierctl report`."""

from datetime import datetime, timezone
from pathlib import Path
from typing import Annotated, Any

import typer

from tierctl.engine.operations.history import last_drills
from tierctl.engine.storage.journal import Event, read_journal
from tierctl.errors import UsageError
from tierctl.tools import changes, options, output_file, render
from tierctl.tools.report import pages
from tierctl.tools.report.content import Content
from tierctl.tools.report.from_run import content_of_run
from tierctl.tools.views.checkpoints import warn_of_problems


def command(
    ctx: typer.Context,
    to: Annotated[Path | None, options.file("--to", "Where to write the page.")] = None,
    as_json: options.Json = False,
) -> None:
    """Write an HTML page with the run's history.

    The page shows the copies over time, the stalls, the failures and the last drill.

    Examples:
      tierctl report --to report.html
    """
    if to:
        pages.require_replaceable(to)
    elif not as_json:
        raise UsageError('name the page, like "tierctl report --to report.html", or add --json')
    run = options.run_of(ctx)
    now = datetime.now(timezone.utc)
    inventory = run.list_tiers()
    journal = read_journal(run, run.listed(inventory))
    content = content_of_run(run, inventory, journal, now)
    warn_of_problems(run, inventory)
    if to:
        output_file.write(to, pages.single(content))
        render.note(f"wrote {to}")
    if as_json:
        render.as_json(_as_data(content, journal))
    if run.outages(inventory) and not content.history.stays:  # A script must not mistake it for a new run.
        raise typer.Exit(1)


def _as_data(content: Content, journal: list[Event]) -> dict[str, Any]:
    history = content.history
    copies = [
        {
            "tier": copy.tier,
            "checkpoint": copy.checkpoint,
            "step": copy.step,
            "bytes": copy.bytes,
            "path": f"{content.tiers[copy.tier].folder}/{copy.checkpoint}",
            "began": copy.began,
            "sealed": copy.sealed,
            "ended": copy.ended,
            "reason": copy.copy_reason,
            "fate": copy.fate,
        }
        for copy in history.stays
    ]
    return {
        "run": content.policy.run,
        "start": history.start,
        "end": history.end,
        "copies": copies,
        "stalls": [{"time": s.time, "step": s.step, "seconds": s.seconds} for s in history.stalls],
        "failures": [{"time": i.time, "tier": i.tier, "message": i.what} for i in history.incidents],
        "drills": list(map(changes.event_as_data, last_drills(journal).values())),
    }
