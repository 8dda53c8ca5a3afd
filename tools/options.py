"""The arguments that several commands take, and the run that they name."""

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
from tierctl.errors import NotFound, TierError, UsageError
from tierctl.policies.config.units import parse_count, parse_duration, parse_number
from tierctl.tiers import layout
from tierctl.tiers.format.manifest import Metrics
from tierctl.tiers.util.log import log
from tierctl.tiers.util.urls import without_password

T = TypeVar("T")

DEFAULT_POLICY = "run.yaml"
_NEED_NO_RUN = ("bench", "check", "import")


def parsed(option: str, text: str, parse: Callable[[str], T]) -> T:
    try:
        return parse(text)
    except ValueError as error:
        raise UsageError(f"{option}: {error}") from None


def if_given(option: str, text: str | None, parse: Callable[[str], T]) -> T | None:
    return None if text is None else parsed(option, text, parse)


def whole(*names: str, least: int, help: str, metavar: str = "N") -> Any:
    """An option for a number in any form that a policy takes, such as 10_000 or 1e4."""
    parse = partial(parse_count, least=least)
    return typer.Option(*names, metavar=metavar, help=help, parser=lambda text: parsed(names[0], text, parse))


def tier(option: str, help: str) -> Any:
    return typer.Option(option, metavar="TIER", help=help, parser=lambda text: parsed(option, text, name))


def folder(option: str, help: str) -> Any:
    return typer.Option(option, metavar="DIR", help=help, parser=lambda text: parsed(option, text, path))


def file(option: str, help: str) -> Any:
    return typer.Option(
        option, metavar="FILE", help=help, parser=lambda text: parsed(option, text, file_path)
    )


def name(text: str) -> str:
    """Of a tier or a run, with its accents spelled as a policy has them."""
    if not text.strip():
        raise ValueError("the name is empty")
    return unicodedata.normalize("NFC", text.strip())


def path(text: str) -> Path:
    """Each that it refuses would otherwise mean some place in the working folder."""
    if not text:
        raise ValueError('the path is empty; the working folder is "."')
    if "://" in text:
        raise ValueError(f"{without_password(text)} is a URL; give a path on this machine")
    if (expanded := os.path.expanduser(text)).startswith("~"):
        raise ValueError(f"{text} is in no known home folder; write ~/ for your own, or ./~ for that name")
    return Path(expanded)


def file_path(text: str) -> Path:
    if (found := path(text)).is_dir() or text.endswith("/"):
        raise ValueError(f"{text} is a folder; name a file")
    return found


def _remember_policy(ctx: typer.Context, source: str | None) -> None:
    if source is not None:
        ctx.meta["policy"] = source


def _raise_verbosity(ctx: typer.Context, count: int) -> None:
    """Sets the level of the `tierctl` logger. A -v before the command's name and one after it add up."""
    if count and not ctx.resilient_parsing:
        ctx.meta["verbosity"] = ctx.meta.get("verbosity", 0) + count
        log.setLevel(logging.INFO if ctx.meta["verbosity"] == 1 else logging.DEBUG)


# The options of every command. Their callbacks take the values, so no command has a parameter for them.
_everywhere = partial(typer.Option, expose_value=False, show_default=False)
_POLICY_HELP = "The run's policy, or its folder or URL on one tier. Default: $TIERCTL_POLICY, or ./run.yaml."
_VERBOSE_HELP = "Log on stderr what is done. -vv adds retries and ignored errors."
PolicyFile = Annotated[
    str | None, _everywhere("-c", "--policy", metavar="FILE", callback=_remember_policy, help=_POLICY_HELP)
]
Verbose = Annotated[
    int, _everywhere("-v", "--verbose", count=True, metavar="", callback=_raise_verbosity, help=_VERBOSE_HELP)
]

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would be done, and change nothing.")]
Checkpoint = Annotated[str, typer.Argument(metavar="CKPT", help='"latest", a step, an id or a label.')]
AnyCheckpoint = Annotated[str | None, typer.Argument(metavar="[CKPT]", help="A step, an id or a label.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first on a terminal.")]
Wait = Annotated[
    bool, typer.Option("--wait", help="Wait for a frozen copy to thaw, and do not exit with 75.")
]
From = Annotated[str | None, tier("--from", "Use only this tier's copy.")]


def named_policy(context: typer.Context) -> str | None:
    """Returns the value of -c, or else that of TIERCTL_POLICY, or else ./run.yaml if it exists.

    An empty value is returned as it is. It is probably an unset shell variable, and falling back to
    ./run.yaml could change the wrong run.
    """
    source: str | None = context.meta.get("policy", os.environ.get("TIERCTL_POLICY"))
    return DEFAULT_POLICY if source is None and os.path.lexists(DEFAULT_POLICY) else source


def policy_path(context: typer.Context) -> str:
    """Like `named_policy`, for a command that cannot do without one."""
    if source := named_policy(context):
        return source
    cause = "there is no ./run.yaml" if source is None else "-c or TIERCTL_POLICY is empty"
    raise UsageError(f'{cause}; name the policy with "-c FILE" or TIERCTL_POLICY, or run "tierctl init"')


def run_of(context: typer.Context) -> Run:
    """The run that the command names. A URL must hold a run, as a folder must."""
    run = open_run(path := policy_path(context))
    log.info('opened the run "%s" from %s', run.policy.run, without_password(path))
    if "://" in path and not path.endswith(layout.POLICY) and context.info_name not in _NEED_NO_RUN:
        with suppress(TierError):  # The command itself reports an outage.
            if not any(layout.is_id(name) or name == layout.MARKS for name, _ in run.home.list_folder()):
                place = without_password(path)
                raise NotFound(f"{place} holds no checkpoints; a run's URL is <tier path>/<run>")
    return run


def pair(option: str, text: str, parse: Callable[[str], T]) -> tuple[str, T]:
    """From NAME=VALUE. A name may have an equals sign of its own, like acc@k=5."""
    key, _, value = (piece.strip() for piece in text.rpartition("="))
    if not key or not key.isprintable() or key.endswith("="):
        raise UsageError(f'{option}: {text!r} needs a name, one "=" and a value')
    if re.search(r"=.*[,;\s]", key):
        raise UsageError(f"{option}: {text!r} holds several pairs; give each by itself")
    return key, parsed(f'{option} "{key}"', value, parse)


def metrics(texts: list[str]) -> Metrics:
    found: Metrics = {}
    for key, value in (pair("metric", text, parse_number) for text in texts):
        if key in found:
            raise UsageError(f'the metric "{key}" is given twice')
        found[key] = value
    return found


def duration(option: str, text: str) -> float:
    return parsed(option, text, parse_duration)


def moment(text: str, zone: tzinfo) -> datetime:
    """Without an offset, it is in the policy's time zone, like every time that tierctl shows."""
    iso = re.sub(r" ?(Z|UTC)$", "+00:00", text.strip().upper())
    iso = re.sub(r"(:[0-9.]+) ?([+-][0-9]{2}):?([0-9]{2})$", r"\1\2:\3", iso)  # As date and git print it.
    is_date_with_offset = re.match(r"[0-9-]{10}[+-]", iso)  # Python would read the offset as an hour.
    with suppress(ValueError):
        found = datetime.fromisoformat(iso)
        if 1970 <= found.year < 9999 and not is_date_with_offset:
            return found.replace(tzinfo=found.tzinfo or zone)
    raise ValueError(f"{text!r} is not a time like 2026-03-08 or 2026-03-08T23:30:00+01:00")
