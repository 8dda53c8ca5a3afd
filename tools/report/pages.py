"""Fills the templates. Every value goes through `_as_text`, and is then HTML-escaped."""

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
from tierctl.tools import output_file, render
from tierctl.tools.report import axes, charts, tables
from tierctl.tools.report.content import Content

_MAX_TEXT = 1200
_MAX_ROWS = 500
"""The most rows that one table shows. A comparison divides this number among its simulations."""
_MAX_DETAILED = 8
"""A comparison shows only this many of its simulations in detail."""


class Case(NamedTuple):
    """One of the simulations that are compared."""

    name: str
    goodput: float
    content: Content


def require_replaceable(path: Path) -> None:
    output_file.require_replaceable(path, b"<!doctype html", "an HTML page")


def single(content: Content) -> str:
    """Returns the page about one run."""
    return _fill("run.html", content=content, max_rows=_MAX_ROWS)


def comparison(cases: Sequence[Case]) -> str:
    """Returns the page that compares several simulations."""
    ranked = sorted(range(len(cases)), key=lambda index: -cases[index].goodput)[:_MAX_DETAILED]
    return _fill("comparison.html", cases=cases, ranked=ranked, max_rows=_MAX_ROWS // len(ranked))


def _fill(template: str, **values: object) -> str:
    from jinja2 import Environment, FunctionLoader, StrictUndefined  # Imported here to keep --help fast.

    environment = Environment(
        loader=FunctionLoader(_source),
        autoescape=True,
        finalize=_as_text,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(size=format_size, duration=format_duration, moment=render.moment)
    environment.filters.update(number="{:,}".format, counted=render.count)
    environment.globals.update(axes=axes, charts=charts, tables=tables, version=tierctl.__version__)
    style = _source("style.css")
    digest = b64encode(hashlib.sha256(style.encode()).digest()).decode()
    return environment.get_template(template).render(style=Markup(style), style_digest=digest, **values)


def _source(name: str) -> str:
    return (files("tierctl.tools.report") / "templates" / name).read_text(encoding="utf-8")


def _as_text(value: object) -> object:
    """Removes passwords, escapes control characters and shortens long text. The journal may hold any text."""
    if isinstance(value, Markup) or not isinstance(value, str):
        return value
    text = render.plain(without_password(value) if "://" in value else value)
    return text if len(text) <= _MAX_TEXT else f"{text[:_MAX_TEXT]}…"
