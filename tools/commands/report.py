"""tierctl report"""

from datetime import datetime, timezone
from pathlib import Path
from typing import Annotated, Any

import typer

from tierctl.engine.operations.history import last_drills
from tierctl.engine.storage.journal import Event, read_journal
from tierctl.errors import UsageError
from tierctl.tools import changes, options, output, render
from tierctl.tools.report import pages
from tierctl.tools.report.of_run import sheet_of_run
from tierctl.tools.report.sheet import Sheet
from tierctl.tools.views.checkpoints import warn_of_gaps


def command(
    context: typer.Context,
    to: Annotated[Path | None, options.file("--to", "Where to write the page.")] = None,
    as_json: options.Json = False,
) -> None:
    """Write one HTML page about the run: its copies over time, stalls, failures and last drill."""
    if to:
        pages.require_replaceable(to)
    elif not as_json:
        raise UsageError('name the page, like "tierctl report --to report.html", or ask for --json')
    run, now = options.run_of(context), datetime.now(timezone.utc)
    inventory = run.list_tiers()
    journal = read_journal(run, run.listed(inventory))
    sheet = sheet_of_run(run, inventory, journal, now)
    warn_of_gaps(run, inventory)
    if to:
        output.write_whole(to, pages.single(sheet))
        render.note(f"wrote {to}")
    if as_json:
        render.as_json(_as_data(sheet, journal))
    if run.outages(inventory) and not sheet.history.stays:  # To a script, this must not look like a new run.
        raise typer.Exit(1)


def _as_data(sheet: Sheet, journal: list[Event]) -> dict[str, Any]:
    history = sheet.history
    copies = [
        {
            "tier": stay.tier,
            "checkpoint": stay.checkpoint,
            "step": stay.step,
            "bytes": stay.bytes,
            "path": f"{sheet.places[stay.tier].folder}/{stay.checkpoint}",
            "began": stay.began,
            "sealed": stay.sealed,
            "ended": stay.ended,
            "reason": stay.why_taken,
            "fate": stay.fate,
        }
        for stay in history.stays
    ]
    return {
        "run": sheet.policy.run,
        "start": history.start,
        "end": history.end,
        "copies": copies,
        "stalls": [{"time": s.time, "step": s.step, "seconds": s.seconds} for s in history.stalls],
        "failures": [{"time": i.time, "tier": i.tier, "message": i.what} for i in history.incidents],
        "drills": list(map(changes.event_as_data, last_drills(journal).values())),
    }
