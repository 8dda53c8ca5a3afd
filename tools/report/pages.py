"""Fills the templates. Every value passes `_as_text`, and is then escaped."""

import hashlib
from base64 import b64encode
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

from markupsafe import Markup

import tierctl
from tierctl.policies.config.units import format_duration, format_size
from tierctl.tiers.util.urls import without_password
from tierctl.tools import output, render
from tierctl.tools.render import count
from tierctl.tools.report import axes, charts, tables
from tierctl.tools.report.sheet import Sheet

_DOCTYPE = b"<!doctype html"
_LONGEST_TEXT = 1200
_MOST_ROWS = 500
"""Of one table, shared among the runs on a page."""
_MOST_IN_DETAIL = 8


class Case(NamedTuple):
    """One of the simulations that are compared."""

    name: str
    goodput: float
    sheet: Sheet


def require_replaceable(path: Path) -> None:
    output.require_replaceable(path, _DOCTYPE, "HTML page")


def single(sheet: Sheet) -> str:
    return _fill("run.html", sheet=sheet, most_rows=_MOST_ROWS)


def comparison(cases: Sequence[Case]) -> str:
    ranked = sorted(range(len(cases)), key=lambda index: -cases[index].goodput)[:_MOST_IN_DETAIL]
    return _fill("comparison.html", cases=cases, ranked=ranked, most_rows=_MOST_ROWS // len(ranked))


def _fill(template: str, **values: object) -> str:
    from jinja2 import Environment, FunctionLoader, StrictUndefined  # Here, or it would slow down the help.

    environment = Environment(
        loader=FunctionLoader(_source),
        autoescape=True,
        finalize=_as_text,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        size=format_size,
        duration=format_duration,
        moment=render.moment,
        number="{:,}".format,
        counted=count,
    )
    environment.globals.update(axes=axes, charts=charts, tables=tables, version=tierctl.__version__)
    style = _source("style.css")
    digest = b64encode(hashlib.sha256(style.encode()).digest()).decode()
    return environment.get_template(template).render(style=Markup(style), style_digest=digest, **values)


def _source(name: str) -> str:
    return (files("tierctl.tools.report") / "templates" / name).read_text(encoding="utf-8")


def _as_text(value: object) -> object:
    """Anything in the journal could quote a URL with its password, or be as long as a traceback."""
    if isinstance(value, Markup) or not isinstance(value, str):
        return value
    text = render.plain(without_password(value) if "://" in value else value)
    return text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}…"
