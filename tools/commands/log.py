"""tierctl log"""

from typing import Annotated

import typer

from tierctl.engine.storage.events import sentence
from tierctl.engine.storage.journal import Event, read_journal
from tierctl.engine.storage.run import Run
from tierctl.tiers import layout
from tierctl.tools import changes, options, render


def command(
    context: typer.Context,
    checkpoint: options.AnyCheckpoint = None,
    tier: Annotated[str | None, options.tier("--tier", "Only what happened there.")] = None,
    limit: Annotated[
        int | None, options.whole("--limit", "-n", least=1, help="Only the last so many.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Show the journal, oldest first: every copy, deletion, mark and failure, with its reason."""
    run = options.run_of(context)
    chosen = None if tier is None else run.tier(tier).name
    events = [event for event in read_journal(run, list(run.tiers)) if chosen in (None, event.tier)]
    if checkpoint is not None:
        events = _about(run, checkpoint, events)
    events = events[-limit:] if limit else events
    if not events:
        run.home.list_folder(layout.JOURNAL)  # An unreachable journal must not look like an empty one.
    if as_json:
        render.as_json(list(map(changes.event_as_data, events)))
    elif events:
        rows = ([render.moment(e.time, run.policy), e.node, sentence(e)] for e in events)
        render.table([f"TIME ({run.policy.timezone})", "NODE", "EVENT"], rows)
    else:
        render.line("the journal has no such entries")


def _about(run: Run, name: str, events: list[Event]) -> list[Event]:
    """A step or an id needs no copy, since people ask most about what is gone."""
    ids = {event.checkpoint for event in events if event.checkpoint and layout.is_id(event.checkpoint)}
    digits = name.strip().replace("_", "")
    step = int(digits) if digits.isdecimal() and len(digits) < 20 else None
    named = {id for id in ids if name == id or step == layout.parse_id(id)[0]}
    named = named or {run.find(run.list_tiers(), name).id}
    return [event for event in events if event.checkpoint in named]
