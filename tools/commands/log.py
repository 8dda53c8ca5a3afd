"""The command `tierctl log`."""

from collections.abc import Callable
from contextlib import closing
from typing import Annotated

import typer

from tierctl.engine.storage.journal import Event, read_journal
from tierctl.engine.storage.journal_follower import follow_journal
from tierctl.engine.storage.locate import open_run
from tierctl.engine.storage.log_lines import sentence
from tierctl.engine.storage.run import Run
from tierctl.errors import UsageError
from tierctl.tiers import layout
from tierctl.tools import changes, options, pipes, render

_Filter = Callable[[Event], bool]


def command(
    ctx: typer.Context,
    checkpoint: options.OptionalCheckpoint = None,
    tier: Annotated[str | None, options.tier("--tier", "Show only the events on this tier.")] = None,
    limit: Annotated[int | None, options.positive("--limit", "Show only the last N events.", "-n")] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on printing new events.")] = False,
    as_json: options.Json = False,
) -> None:
    """Show every save, copy, deletion, mark and failure.

    It prints the run's journal, oldest first, with the reason for each event. A step or an id also works
    for a checkpoint that has been deleted.

    With --follow, it then prints each new event, until Ctrl-C or until its pipe closes. The run need not
    exist yet, and --json gives one object per line.

    Examples:
      tierctl log -n 20
      tierctl log 500 --tier lustre
    """
    run = open_run(options.policy_path(ctx)) if follow else options.run_of(ctx)
    tier_name = None if tier is None else run.tier(tier).name

    def is_on_tier(event: Event) -> bool:
        return tier_name in (None, event.tier)

    (_follow if follow else _show)(run, is_on_tier, checkpoint, limit, as_json)


def _show(run: Run, is_on_tier: _Filter, checkpoint: str | None, limit: int | None, as_json: bool) -> None:
    events = list(filter(is_on_tier, read_journal(run, list(run.tiers))))
    if checkpoint is not None:
        named = list(filter(_about(checkpoint), events)) if _is_step_or_id(checkpoint) else []
        events = named or list(
            filter(_about(run.find(run.list_tiers(), checkpoint, or_weights=True).id), events)
        )
    events = events[-limit:] if limit else events
    if not events:
        run.home.list_folder(layout.JOURNAL)  # Raises if the journal is unreachable rather than empty.
    if as_json:
        render.as_json(list(map(changes.event_as_data, events)))
    elif events:
        render.table([f"TIME ({run.policy.timezone})", "NODE", "EVENT"], (_row(run, e) for e in events))
    else:
        render.line("the journal has no such entries")


def _follow(run: Run, is_on_tier: _Filter, checkpoint: str | None, limit: int | None, as_json: bool) -> None:
    """Prints the stored events and then the new ones. A step or an id may name a checkpoint to come."""
    if all(tier.driver.in_memory for tier in run.tiers.values()):
        raise UsageError(
            "a run with only a memory tier has no journal to follow; add a tier, or use on_event"
        )
    if checkpoint is not None and not _is_step_or_id(checkpoint):
        checkpoint = run.find(run.list_tiers(), checkpoint, or_weights=True).id
    filters = [is_on_tier] if checkpoint is None else [is_on_tier, _about(checkpoint)]
    with pipes.until_stdout_closes(), closing(follow_journal(run)) as batches:
        for number, batch in enumerate(batches):
            if number == 0 and not batch:
                render.note(f'the run "{run.policy.run}" has no events yet; waiting for the first')
            events = [event for event in batch if all(is_wanted(event) for is_wanted in filters)]
            for event in events[-limit:] if limit and number == 0 else events:
                if as_json:
                    render.json_line(changes.event_as_data(event))
                else:
                    render.line("  ".join(_row(run, event)))
            pipes.require_reader()


def _row(run: Run, event: Event) -> list[str]:
    return [render.moment(event.time, run.policy), event.node, sentence(event)]


def _as_step(name: str) -> int | None:
    digits = name.strip().replace("_", "")
    return int(digits) if digits.isdecimal() and len(digits) < 20 else None


def _is_step_or_id(name: str) -> bool:
    return _as_step(name) is not None or layout.is_id(layout.checkpoint_of(name))


def _about(step_or_id: str) -> _Filter:
    step = _as_step(step_or_id)
    ids = layout.checkpoint_of(step_or_id), layout.weights_id(step_or_id)
    return lambda event: event.checkpoint in ids if step is None else event.step == step
