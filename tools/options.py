"""The arguments that several commands take, and the run that they name."""

import os
import re
from collections.abc import Callable
from typing import Annotated, TypeVar

import typer

from tierctl.engine.locate import open_run
from tierctl.engine.run import Run
from tierctl.errors import UsageError
from tierctl.policies.units import parse_duration
from tierctl.tiers.manifest import Metrics

T = TypeVar("T")

_POLICY = "tierctl.policy"


def _remember_policy(context: typer.Context, path: str | None) -> None:
    if path is not None:
        context.meta[_POLICY] = path


PolicyFile = Annotated[
    str | None,
    typer.Option(
        "-c",
        "--policy",
        metavar="FILE",
        callback=_remember_policy,
        expose_value=False,
        help="The run's policy, or its folder or URL on one tier. Default: $TIERCTL_POLICY.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would be done, and change nothing.")]
Checkpoint = Annotated[str, typer.Argument(metavar="CKPT", help='"latest", a step, an id or a label.')]
AnyCheckpoint = Annotated[str | None, typer.Argument(metavar="[CKPT]", help="A step, an id or a label.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first on a terminal.")]
Wait = Annotated[
    bool, typer.Option("--wait", help="Wait for a frozen copy to thaw, and do not exit with 75.")
]
From = Annotated[str | None, typer.Option("--from", metavar="TIER", help="Use only this tier's copy.")]


def named_policy(context: typer.Context) -> str | None:
    path: str | None = context.meta.get(_POLICY, os.environ.get("TIERCTL_POLICY"))
    return path


def policy_path(context: typer.Context) -> str:
    if path := named_policy(context):
        return path
    raise UsageError('name the policy with "-c run.yaml" or TIERCTL_POLICY; "tierctl init" writes one')


def run_of(context: typer.Context) -> Run:
    return open_run(policy_path(context))


def metrics(pairs: list[str]) -> Metrics:
    found: Metrics = {}
    for pair in pairs:
        name, _, value = (piece.strip() for piece in pair.rpartition("="))
        if not name or not name.isprintable():
            raise UsageError(f"{pair!r} is not a metric; write it like val_loss=1.83")
        if name in found:
            raise UsageError(f'the metric "{name}" is given twice')
        try:
            found[name] = int(value) if re.fullmatch(r"[+-]?[0-9_]{1,24}", value) else float(value)
        except ValueError:
            raise UsageError(f'a metric is a number, and "{name}" is given as {value!r}') from None
    return found


def duration(option: str, text: str) -> float:
    return parsed(option, text, parse_duration)


def parsed(option: str, text: str, parse: Callable[[str], T]) -> T:
    try:
        return parse(text)
    except ValueError as error:
        raise UsageError(f"{option}: {error}") from None
