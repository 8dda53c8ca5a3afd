"""The options and arguments that several commands share, their parsers, and the run that -c names."""

import logging
import os
import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, tzinfo
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from tierctl.engine.storage.locate import open_run
from tierctl.engine.storage.run import Run
from tierctl.errors import UsageError
from tierctl.policies.config.units import parse_count, parse_duration, parse_number
from tierctl.tiers.format.manifest import Metrics
from tierctl.tiers.util.log import log
from tierctl.tiers.util.urls import without_password

T = TypeVar("T")

DEFAULT_POLICY = "run.yaml"
_ACCEPT_EMPTY_RUN = ("bench", "check", "import")


def parsed(option: str, text: str, parse: Callable[[str], T]) -> T:
    """Parses an option's value, and turns a ValueError into a UsageError that names the option."""
    try:
        return parse(text)
    except ValueError as error:
        raise UsageError(f"{option}: {error}") from None


def parse_name(text: str) -> str:
    """Parses the name of a tier or a run. Accents are normalized as they are in a policy."""
    if not text.strip():
        raise ValueError("the name is empty")
    return unicodedata.normalize("NFC", text.strip())


def parse_path(text: str) -> Path:
    """Parses a local path. Rejects "", a URL and an unknown ~user, which Path would treat as relative."""
    if not text:
        raise ValueError('the path is empty; the working folder is "."')
    if "://" in text:
        raise ValueError(f"{without_password(text)} is a URL; give a path on this machine")
    if (expanded := os.path.expanduser(text)).startswith("~"):
        raise ValueError(f"{text} is in no known home folder; write ~/ for your own, or ./~ for that name")
    return Path(expanded)


def parse_file(text: str) -> Path:
    """Parses the path of a file. Shell completion runs parsers too, so this does not look at the disk."""
    if text.endswith("/"):
        raise ValueError(f"{text} is a folder; name a file")
    return parse_path(text)


def parse_time(text: str, zone: tzinfo) -> datetime:
    """Parses a date or a time. One without an offset is in `zone`, like every time that tierctl shows."""
    iso = re.sub(r" ?(Z|UTC)$", "+00:00", text.strip().upper())
    iso = re.sub(r"(:[0-9.]+) ?([+-][0-9]{2}):?([0-9]{2})$", r"\1\2:\3", iso)  # As date and git print it.
    is_date_with_offset = re.match(r"[0-9-]{10}[+-]", iso)  # Python would read the offset as an hour.
    with suppress(ValueError):
        time = datetime.fromisoformat(iso)
        if 1970 <= time.year < 9999 and not is_date_with_offset:
            return time.replace(tzinfo=time.tzinfo or zone)
    raise ValueError(f"{text!r} is not a time like 2026-03-08 or 2026-03-08T23:30:00+01:00")


def parse_pair(option: str, text: str, parse: Callable[[str], T]) -> tuple[str, T]:
    """Parses NAME=VALUE. The name may contain an equals sign, as in acc@k=5."""
    key, _, value = (piece.strip() for piece in text.rpartition("="))
    if not key or not key.isprintable() or key.endswith("="):
        raise UsageError(f'{option}: {text!r} needs a name, one "=" and a value')
    if re.search(r"=.*[,;\s]", key):
        raise UsageError(f"{option}: {text!r} holds several pairs; give each one separately")
    return key, parsed(f'{option} "{key}"', value, parse)


def parse_metrics(texts: list[str]) -> Metrics:
    metrics: Metrics = {}
    for key, value in (parse_pair("metric", text, parse_number) for text in texts):
        if key in metrics:
            raise UsageError(f'the metric "{key}" is given twice')
        metrics[key] = value
    return metrics


def typed(metavar: str, parse: Callable[[str], object], name: str, help: str, *aliases: str) -> Any:
    """Declares an option whose value goes through `parse`."""
    return typer.Option(
        name, *aliases, metavar=metavar, help=help, parser=lambda text: parsed(name, text, parse)
    )


# Each of these takes a name and a help text, and declares an option of that type.
tier = partial(typed, "TIER", parse_name)
folder = partial(typed, "DIR", parse_path)
file = partial(typed, "FILE", parse_file)
duration = partial(typed, "DURATION", parse_duration)
positive = partial(typed, "N", partial(parse_count, least=1))
non_negative = partial(typed, "N", partial(parse_count, least=0))


def _remember_policy(ctx: typer.Context, source: str | None) -> None:
    if source is not None:
        ctx.meta["policy"] = source


def _raise_verbosity(ctx: typer.Context, count: int) -> None:
    """Sets the level of the `tierctl` logger. A -v before the command's name and one after it add up."""
    if count:
        ctx.meta["verbosity"] = ctx.meta.get("verbosity", 0) + count
        log.setLevel(logging.INFO if ctx.meta["verbosity"] == 1 else logging.DEBUG)


# The options that every command accepts. Callbacks handle the values, so no command has a parameter for them.
_everywhere = partial(typer.Option, expose_value=False, show_default=False)
_POLICY_HELP = "The run's policy, or its folder or URL on one tier. Default: $TIERCTL_POLICY, or ./run.yaml."
_VERBOSE_HELP = "Log each action to stderr. -vv adds retries and ignored errors."
PolicyFile = Annotated[
    str | None, _everywhere("-c", "--policy", metavar="FILE", callback=_remember_policy, help=_POLICY_HELP)
]
Verbose = Annotated[
    int, _everywhere("-v", "--verbose", count=True, metavar="", callback=_raise_verbosity, help=_VERBOSE_HELP)
]

Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Print what would be done, and change nothing.")]
Checkpoint = Annotated[str, typer.Argument(metavar="CKPT", help='"latest", a step, an id or a label.')]
OptionalCheckpoint = Annotated[str | None, typer.Argument(metavar="CKPT", help="A step, an id or a label.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask for confirmation on a terminal.")]
Wait = Annotated[bool, typer.Option("--wait", help="Wait for a frozen copy to thaw, instead of exiting 75.")]
From = Annotated[str | None, tier("--from", "Use only the copy on this tier.")]


def named_policy(ctx: typer.Context) -> str | None:
    """Returns the value of -c, or else that of TIERCTL_POLICY, or else ./run.yaml if it exists.

    An empty value is returned as it is. It is probably an unset shell variable, and falling back to
    ./run.yaml could change the wrong run.
    """
    source: str | None = ctx.meta.get("policy", os.environ.get("TIERCTL_POLICY"))
    return DEFAULT_POLICY if source is None and os.path.lexists(DEFAULT_POLICY) else source


def policy_path(ctx: typer.Context) -> str:
    """Like `named_policy`, but raises UsageError if there is none."""
    if source := named_policy(ctx):
        return source
    cause = "there is no ./run.yaml" if source is None else "-c or TIERCTL_POLICY is empty"
    raise UsageError(f'{cause}; name the policy with "-c FILE" or TIERCTL_POLICY, or run "tierctl init"')


def run_of(ctx: typer.Context) -> Run:
    """Opens the run that -c or its default names.

    Raises NotFound for a URL that holds no run, unless the command is in `_ACCEPT_EMPTY_RUN`.
    """
    source = policy_path(ctx)
    run = open_run(source)
    log.info('opened the run "%s" from %s', run.policy.run, without_password(source))
    if ctx.info_name not in _ACCEPT_EMPTY_RUN:
        run.require_checkpoints_at_url()
    return run
