"""The kinds of value that a policy is made of, and how a wrong one is explained."""

import difflib
import os
import re
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Annotated, Any
from zoneinfo import ZoneInfo, available_timezones

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    PlainSerializer,
    PlainValidator,
    model_validator,
)

from tierctl.policies.config import units
from tierctl.policies.config.units import Interval

NOTHING = "nothing; ~ and null mean that too, unless they are in quotes"


class Invalid(ValueError):
    """A fault at a place below the model that finds it, so that the message gives the right line."""

    def __init__(self, message: str, *place: str | int) -> None:
        super().__init__(message)
        self.place = place


def suggest(word: object, choices: Iterable[str]) -> str:
    choices = list(choices)
    by_lower = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(unicodedata.normalize("NFKC", str(word)).lower(), by_lower, n=1)
    if close:
        return f'did you mean "{by_lower[close[0]]}"?'
    return f"use one of {', '.join(choices)}" if len(choices) <= 24 else "check its spelling"


def _reject_unknown_keys(data: Any, known: Iterable[str]) -> None:
    known = list(known)
    for key in data if isinstance(data, Mapping) else ():
        if key not in known:
            fix = "put a plain space after the colon" if ":" in str(key) else suggest(key, known)
            raise Invalid(f'unknown key "{key}"; {fix}', key)


def one_of(*choices: str) -> BeforeValidator:
    def choose(value: object) -> str:
        if (word := str(value).strip().lower()) not in choices:
            raise ValueError(f'"{value}" is not known; {suggest(value, choices)}')
        return word

    return BeforeValidator(choose)


def parse_name(value: object) -> str:
    if value is None:
        raise ValueError(f"expected a name, but found {NOTHING}")
    name = str(value) if isinstance(value, str | int) and not isinstance(value, bool) else ""
    # Two spellings of one accent look alike, and must not be two runs.
    name = unicodedata.normalize("NFC", name)
    try:
        fits = 0 < len(os.fsencode(name)) <= 200 and name == name.strip()
    except UnicodeEncodeError:
        raise ValueError(f"{name!a} cannot be a file's name in this locale; set LC_ALL=C.UTF-8") from None
    if odd := next((character for character in name if not character.isprintable()), None):
        raise ValueError(f"{value!r} cannot be a name: remove the invisible character {odd!a}")
    if not fits or name[0] in ".-" or re.search(r"[/\\*?\[\]]", name):
        raise ValueError(
            f"{value!r} cannot be a name: use up to 200 bytes of printable text without / \\ * ? [ ], "
            "and start with neither a dot nor a dash"
        )
    return name


def require_path(path: str) -> None:
    """A doubtful one would become a folder beside the policy. It is not quoted: it may hold a password."""
    if not path.strip():
        raise ValueError("an empty text cannot be a path")
    if odd := next(
        (character for character in path if not character.replace("\xa0", " ").isprintable()), None
    ):
        raise ValueError(f"text with the character {odd!a} cannot be a path")
    if path[0] in "“”„‘’«`":
        raise ValueError(f'YAML does not take {path[0]} for a quote; use a plain "')
    if path[0] in " \xa0" and path.lstrip()[0] in "/~":
        raise ValueError("it starts with a space; remove that")
    if os.path.expanduser(path).startswith("~"):
        raise ValueError("no such home folder is known; write ~/ for your own, or ./~ for a folder so named")


def known_zone(name: str) -> str:
    if name.upper() == "UTC":
        return "UTC"
    try:
        if name != "localtime":  # It would differ between the trainer and the nightly job.
            return ZoneInfo(name).key
    except (KeyError, ValueError, OSError):
        pass
    zones = available_timezones() - {"localtime"}
    raise ValueError(f'"{name}" is not a time zone like Europe/Paris; {suggest(name, zones)}')


Name = Annotated[str, BeforeValidator(parse_name)]
Count = Annotated[int, BeforeValidator(units.parse_count)]
Size = Annotated[int, BeforeValidator(units.parse_size)]
Rate = Annotated[int, BeforeValidator(units.parse_rate)]
Price = Annotated[float, BeforeValidator(units.parse_price), PlainSerializer(units.spell_price)]
Duration = Annotated[float, BeforeValidator(units.parse_duration), PlainSerializer(units.spell_duration)]
Every = Annotated[Interval, PlainValidator(units.parse_interval), PlainSerializer(str, return_type=str)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True, hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, data: Any) -> Any:
        _reject_unknown_keys(data, cls.known_keys(data))
        return data

    @classmethod
    def known_keys(cls, data: Any) -> Iterable[str]:
        return cls.model_fields


def as_list(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]
