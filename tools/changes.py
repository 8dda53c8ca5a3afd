"""Helpers for the commands that change a run: printing each change, confirming, and the exit status."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import typer

from tierctl.engine.operations.context import CommandContext
from tierctl.engine.storage.journal import Event
from tierctl.engine.storage.log_lines import sentence
from tierctl.engine.storage.run import Run
from tierctl.engine.storage.visibility import HiddenTiers, hidden_tiers
from tierctl.errors import Refused
from tierctl.tools import progress, render


@contextmanager
def tracking(run: Run, *, dry_run: bool, quiet: bool) -> Iterator[CommandContext]:
    """Opens a `CommandContext` that shows progress, and prints each change unless `quiet`."""

    def show(event: Event) -> None:
        if not quiet:
            render.line(sentence(event, dry_run))

    with (
        progress.meter() as meter,
        CommandContext(run, dry_run=dry_run, meter=meter, on_event=show) as context,
    ):
        yield context


def event_as_data(event: Event) -> dict[str, Any]:
    return dict(event)


def as_data(context: CommandContext) -> dict[str, Any]:
    """Returns the JSON entries that are common to all commands that change a run."""
    actions = list(map(event_as_data, context.events))
    return {
        "run": context.run.policy.run,
        "dry_run": context.dry_run,
        "actions": actions,
        "failures": context.failures,
    }


def hidden_as_data(hidden: HiddenTiers | None) -> dict[str, Any]:
    """Returns the JSON entry for the tiers and nodes that are not visible from this node."""
    return {"out_of_sight": hidden and {"tiers": hidden.tiers, "nodes": hidden.nodes}}


def note_hidden(context: CommandContext, checkpoint: str | None, advice: str) -> HiddenTiers | None:
    """Prints a note about the tiers and nodes that are not visible from this node, and returns them."""
    if hidden := hidden_tiers(context.run.policy, context.inventory, checkpoint):
        render.note(f"{hidden}; {advice}")
    return hidden


def confirm(question: str, *, skip: bool) -> None:
    """Asks a yes-or-no question if stdin is a terminal, and raises Refused unless the answer is yes."""
    if not skip and sys.stdin and sys.stdin.isatty():
        print(f"{render.plain(question)} [y/N] ", end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise Refused("not confirmed, so nothing was changed")


def finish(context: CommandContext, as_json: bool, idle: str = "", **more: Any) -> None:
    """Ends a command. It prints the JSON with the keys in `more`, or `idle` if there was nothing to do."""
    if as_json:
        render.as_json(as_data(context) | more)
    elif idle and not context.events and not context.failures:
        render.line(idle)
    exit_if_failed(context.failures)


def exit_if_failed(failures: list[str]) -> None:
    """Prints each failure as an error, and exits with status 1 if there is one."""
    for failure in failures:
        render.error(render.plain(failure))
    if failures:
        raise typer.Exit(1)
