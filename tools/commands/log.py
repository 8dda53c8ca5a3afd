"""The command `tierctl log`."""

from typing import Annotated

import typer

from tierctl.engine.storage.journal import Event, read_journal
from tierctl.engine.storage.log_lines import sentence, step_of
from tierctl.engine.storage.run import Run
from tierctl.tiers import layout
from tierctl.tools import changes, options, render


def command(
    ctx: typer.Context,
    checkpoint: options.OptionalCheckpoint = None,
    tier: Annotated[str | None, options.tier("--tier", "Show only the events on this tier.")] = None,
    limit: Annotated[int | None, options.positive("--limit", "Show only the last N events.", "-n")] = None,
    as_json: options.Json = False,
) -> None:
    """Show every save, copy, deletion, mark and failure.

    It prints the run's journal, oldest first, with the reason for each event. A step or an id also works
    for a checkpoint that has been deleted.

    Examples:
      tierctl log -n 20
      tierctl log 500 --tier lustre
    """
    run = options.run_of(ctx)
    tier_name = None if tier is None else run.tier(tier).name
    events = [event for event in read_journal(run, list(run.tiers)) if tier_name in (None, event.tier)]
    if checkpoint is not None:
        events = _about(run, checkpoint, events)
    events = events[-limit:] if limit else events
    if not events:
        run.home.list_folder(layout.JOURNAL)  # Raises if the journal is unreachable rather than empty.
    if as_json:
        render.as_json(list(map(changes.event_as_data, events)))
    elif events:
        rows = ([render.moment(event.time, run.policy), event.node, sentence(event)] for event in events)
        render.table([f"TIME ({run.policy.timezone})", "NODE", "EVENT"], rows)
    else:
        render.line("the journal has no such entries")


def _about(run: Run, name: str, events: list[Event]) -> list[Event]:
    """Returns the events of the named checkpoint. A step or an id is looked up in the events themselves."""
    steps = {event.checkpoint: step for event in events if (step := step_of(event)) is not None}
    digits = name.strip().replace("_", "")
    number = int(digits) if digits.isdecimal() and len(digits) < 20 else None
    ids = {id for id, step in steps.items() if name == id or number == step}
    ids = ids or {run.find(run.list_tiers(), name).id}
    return [event for event in events if event.checkpoint in ids]
