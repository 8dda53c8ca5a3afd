"""The types of a policy's values, the base class of its sections, and the errors for wrong values."""

import difflib
import os
import re
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Annotated, Any
from zoneinfo import ZoneInfo, available_timezones

from pydantic import BaseModel, BeforeValidator, ConfigDict, PlainSerializer, PlainValidator, model_validator

from tierctl.policies.config import units
from tierctl.policies.config.units import Interval

NOTHING = "nothing; ~ and null mean that too, unless they are in quotes"
STATE_PATH = re.compile(r"[^\s.,;*](?:[^,;*]*[^\s.,;*])?")
_HOMES = {"incremental": 'under "save"', "keep_weights": 'in a tier, beside its "keep"'}
"""Where the keys belong that are easily put into another section."""


class Invalid(ValueError):
    """A validation error with the path of the wrong key below the model, so that its line can be found."""

    def __init__(self, message: str, *place: str | int) -> None:
        super().__init__(message)
        self.place = place


def suggest(word: object, choices: Iterable[str]) -> str:
    """Advice for an unknown word: the closest of `choices`, or else all of them."""
    choices = list(choices)
    by_lower = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(unicodedata.normalize("NFKC", str(word)).lower(), by_lower, n=1)
    if close:
        return f'did you mean "{by_lower[close[0]]}"?'
    return f"use one of {', '.join(choices)}" if len(choices) <= 24 else "check its spelling"


def one_of(*choices: str) -> BeforeValidator:
    """A validator that accepts one of `choices` in any letter case."""

    def choose(value: object) -> str:
        if (word := str(value).strip().lower()) not in choices:
            raise ValueError(f'"{value}" is not known; {suggest(value, choices)}')
        return word

    return BeforeValidator(choose)


def _first_unprintable(text: str) -> str | None:
    return next((character for character in text if not character.isprintable()), None)


def parse_name(value: object) -> str:
    """Validates the name of a run, a tier or a label, which must be usable as a file name."""
    if value is None:
        raise ValueError(f"expected a name, but found {NOTHING}")
    name = str(value) if isinstance(value, str | int) and not isinstance(value, bool) else ""
    # Unicode has two encodings of an accented letter, which must not name two runs.
    name = unicodedata.normalize("NFC", name)
    try:
        fits = 0 < len(os.fsencode(name)) <= 200 and name == name.strip()
    except UnicodeEncodeError:
        raise ValueError(f"{name!a} cannot be a file's name in this locale; set LC_ALL=C.UTF-8") from None
    if odd := _first_unprintable(name):
        raise ValueError(f"{value!r} cannot be a name: remove the invisible character {odd!a}")
    if not fits or name[0] in ".-" or re.search(r"[/\\*?\[\]]", name):
        raise ValueError(
            f"{value!r} cannot be a name: use up to 200 bytes of printable text without / \\ * ? [ ], "
            "and start with neither a dot nor a dash"
        )
    return name


def require_path(path: str) -> None:
    """Refuses a path that is probably mistyped, and would become a folder beside the policy.

    The messages do not quote the path, because it may hold a password.
    """
    if not path.strip():
        raise ValueError("an empty text cannot be a path")
    if odd := _first_unprintable(path.replace("\xa0", " ")):
        raise ValueError(f"text with the character {odd!a} cannot be a path")
    if path[0] in "“”„‘’«`":
        raise ValueError(f'YAML does not take {path[0]} for a quote; use a plain "')
    if path[0] in " \xa0" and path.lstrip()[0] in "/~":
        raise ValueError("it starts with a space; remove that")
    if os.path.expanduser(path).startswith("~"):
        raise ValueError("no such home folder is known; write ~/ for your own, or ./~ for a folder so named")


def parse_state_paths(value: object) -> tuple[str, ...]:
    """Validates one path in a state, or a list of them. A mistyped one would match nothing."""
    paths = value if isinstance(value, list | tuple) else [value]
    if not paths or not all(isinstance(path, str) and STATE_PATH.fullmatch(path) for path in paths):
        raise ValueError("list keys of the state, as in [model, ema], without wildcards or blank entries")
    return tuple(map(str, paths))


def known_zone(name: str) -> str:
    """Returns the IANA name of a time zone, or raises ValueError."""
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
    """The base of the policy's models. It is immutable, and refuses unknown keys with a suggestion."""

    model_config = ConfigDict(frozen=True, defer_build=True, hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, data: Any) -> Any:
        known = list(cls.known_keys(data))
        for key in data if isinstance(data, Mapping) else ():
            if key not in known:
                fix = "put a plain space after the colon" if ":" in str(key) else suggest(key, known)
                fix = f"it belongs {_HOMES[key]}" if key in _HOMES else fix
                raise Invalid(f'unknown key "{key}"; {fix}', key)
        return data

    @classmethod
    def known_keys(cls, data: Any) -> Iterable[str]:
        return cls.model_fields


def as_list(value: object) -> object:
    """Treats a single value as a list of one."""
    return value if isinstance(value, list | tuple) else [value]
