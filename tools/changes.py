"""What all commands that change data have in common: a line for each change, and a true exit status."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import typer

from tierctl.engine.operations.context import CommandContext
from tierctl.engine.storage.events import sentence, step_of
from tierctl.engine.storage.journal import Event
from tierctl.engine.storage.run import Run
from tierctl.engine.storage.visibility import Unseen, out_of_sight
from tierctl.errors import Refused
from tierctl.tools import progress, render


def event_as_data(event: Event) -> dict[str, Any]:
    return {**dict(event), "step": step_of(event)}


def account(operator: CommandContext) -> dict[str, Any]:
    return {
        "run": operator.run.policy.run,
        "dry_run": operator.dry_run,
        "actions": list(map(event_as_data, operator.events)),
        "failures": operator.failures,
    }


@contextmanager
def operating(run: Run, *, dry_run: bool, quiet: bool) -> Iterator[CommandContext]:
    def show(event: Event) -> None:
        if not quiet:
            render.line(sentence(event, dry_run))

    with (
        progress.meter() as meter,
        CommandContext(run, dry_run=dry_run, meter=meter, on_event=show) as operator,
    ):
        yield operator


def unseen_as_data(unseen: Unseen | None) -> dict[str, list[str]] | None:
    return {"tiers": unseen.tiers, "nodes": unseen.nodes} if unseen else None


def note_unseen(operator: CommandContext, checkpoint: str | None, advice: str) -> dict[str, list[str]] | None:
    """Says what the command cannot reach from here, and returns the same for its JSON."""
    if unseen := out_of_sight(operator.run.policy, operator.inventory, checkpoint):
        render.note(f"{unseen}; {advice}")
    return unseen_as_data(unseen)


def confirm(question: str, *, skip: bool) -> None:
    """Asks only where someone can answer."""
    if skip or not (sys.stdin and sys.stdin.isatty()):
        return
    print(f"{render.plain(question)} [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise Refused("not confirmed, so nothing was changed")


def conclude(operator: CommandContext, as_json: bool, idle: str = "", **more: object) -> None:
    """`idle` is what to say if there was nothing to do; `more` goes into the JSON."""
    if as_json:
        render.as_json(account(operator) | more)
    elif idle and not operator.events and not operator.failures:
        render.line(idle)
    exit_for(operator.failures)


def exit_for(failures: list[str]) -> None:
    for failure in failures:
        render.error(render.plain(failure))
    if failures:
        raise typer.Exit(1)
