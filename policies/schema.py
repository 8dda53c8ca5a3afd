"""What a policy can say. Every model dumps to plain data that validates to the same model."""

import difflib
import os
import re
import unicodedata
from collections.abc import Iterable, Mapping
from datetime import timezone, tzinfo
from typing import Annotated, Any, Literal
from zoneinfo import ZoneInfo, available_timezones

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from tierctl.policies import units
from tierctl.policies.units import Interval
from tierctl.tiers.driver import Driver, Options
from tierctl.tiers.drivers import driver_names, driver_type
from tierctl.tiers.urls import without_password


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


def _one_of(*choices: str) -> BeforeValidator:
    def choose(value: object) -> str:
        if (word := str(value).strip().lower()) not in choices:
            raise ValueError(f'"{value}" is not known; {suggest(value, choices)}')
        return word

    return BeforeValidator(choose)


def _name(value: object) -> str:
    name = str(value) if isinstance(value, str | int) and not isinstance(value, bool) else ""
    # Two spellings of one accent look alike, and must not be two runs.
    name = unicodedata.normalize("NFC", name)
    try:
        fits = name.isprintable() and 0 < len(os.fsencode(name)) <= 200 and name == name.strip()
    except UnicodeEncodeError:
        raise ValueError(f"{name!a} cannot be a file's name in this locale; set LC_ALL=C.UTF-8") from None
    if not fits or name[0] in ".-" or re.search(r"[/\\*?\[\]]", name):
        raise ValueError(
            f"{value!r} cannot be a name: use up to 200 bytes of printable text without / \\ * ? [ ], "
            "and start with neither a dot nor a dash"
        )
    return name


def _timezone(name: str) -> str:
    if name.upper() == "UTC":
        return "UTC"
    try:
        if name != "localtime":  # It would differ between the trainer and the nightly job.
            return ZoneInfo(name).key
    except (KeyError, ValueError, OSError):
        pass
    raise ValueError(f'"{name}" is not a time zone like Europe/Paris; {suggest(name, available_timezones())}')


Name = Annotated[str, BeforeValidator(_name)]
Count = Annotated[int, BeforeValidator(units.parse_count)]
Size = Annotated[int, BeforeValidator(units.parse_size)]
Rate = Annotated[int, BeforeValidator(units.parse_rate)]
Duration = Annotated[float, BeforeValidator(units.parse_duration), PlainSerializer(units.spell_duration)]
Every = Annotated[Interval, PlainValidator(units.parse_interval), PlainSerializer(str, return_type=str)]


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, data: Any) -> Any:
        _reject_unknown_keys(data, cls.known_keys(data))
        return data

    @classmethod
    def known_keys(cls, data: Any) -> Iterable[str]:
        return cls.model_fields


class Best(_Section):
    metric: str = Field(min_length=1)
    mode: Annotated[Literal["min", "max"], _one_of("min", "max")]
    count: Count = 1
    wait: Duration | None = None


def _as_list(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


class Keep(_Section):
    last: Count | None = None
    hourly: Count | None = None
    daily: Count | None = None
    weekly: Count | None = None
    monthly: Count | None = None
    within: Duration | None = None
    best: Annotated[tuple[Best, ...], BeforeValidator(_as_list)] = ()
    milestones: dict[str, Count] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _keeps_something(self) -> "Keep":
        if not any(value for _, value in self):
            raise ValueError("an empty keep would keep nothing; add a rule such as last: 3, or remove keep")
        for name in self.milestones:
            if name != "step" and name.lower() in ("step", "steps"):  # As a metric, it would keep nothing.
                raise Invalid(f'unknown key "{name}"; did you mean "step"?', "milestones", name)
        return self


class Save(_Section):
    every: Every = Interval(seconds=1800)
    snapshot: Annotated[Literal["eager", "lazy"], _one_of("eager", "lazy")] = "eager"
    timeout: Duration = 600.0
    on_signal: Annotated[
        tuple[Annotated[str, BeforeValidator(units.parse_signal)], ...], BeforeValidator(_as_list)
    ] = ()
    grace: Duration = 30.0


class TierPolicy(_Section):
    """Keys beyond these belong to the driver."""

    model_config = ConfigDict(extra="allow")

    name: Name
    driver: str
    path: str
    capacity: Size | None = None
    bandwidth: Rate | None = None
    timeout: Duration = 60.0
    every: Every | None = None
    promote: Annotated[Literal["auto", "nightly", "manual"], _one_of("auto", "nightly", "manual")] = "auto"
    training_access: bool = True
    compress: Annotated[Literal["zstd", "none"], _one_of("zstd", "none")] = "none"
    replicas: Count = 1
    keep: Keep | None = None

    @property
    def driver_type(self) -> type[Driver]:
        return driver_type(self.driver)

    @property
    def driver_options(self) -> Options:
        return self.driver_type.options_type.model_validate(self.model_extra)

    @property
    def is_memory(self) -> bool:
        return self.driver_type.in_memory

    @property
    def per_node(self) -> bool:
        return self.driver_type.per_node

    @property
    def rules(self) -> Keep | None:
        return self.keep or (Keep(last=1) if self.is_memory else None)

    @classmethod
    def known_keys(cls, data: Any) -> Iterable[str]:
        if not isinstance(data, Mapping) or "driver" not in data:
            return cls.model_fields
        return [*cls.model_fields, *_find_driver(data["driver"])[1].options_type.model_fields]

    @model_validator(mode="before")
    @classmethod
    def _normalise(cls, data: Any, info: ValidationInfo) -> Any:
        if not isinstance(data, Mapping) or "driver" not in data:
            return data
        name, driver = _find_driver(data["driver"])
        data = {**data, "driver": name}
        if "keep" in data and data["keep"] is None:
            data["keep"] = {}
        if isinstance(path := data.get("path"), str | os.PathLike):
            try:
                if not os.fspath(path).strip() or not os.fspath(path).isprintable():
                    raise ValueError(f"{path!r} cannot be a path")
                data["path"] = driver.resolve(
                    os.fspath(path), (info.context or {}).get("base") or os.getcwd()
                )
            except ValueError as error:
                raise Invalid(str(error), "path") from None
        return data

    @model_validator(mode="after")
    def _consistent(self) -> "TierPolicy":
        try:
            _ = self.driver_options
        except ValidationError as error:
            first = error.errors()[0]
            raise Invalid(first["msg"].removeprefix("Value error, "), *first["loc"]) from None
        if self.is_memory:
            if self.compress != "none":
                raise Invalid("the memory tier holds the snapshot itself; compress a lower tier", "compress")
            for key, plain in (("every", None), ("promote", "auto"), ("training_access", True)):
                if getattr(self, key) != plain:
                    raise Invalid(f"every save lands on the memory tier; remove {key} from it", key)
        if self.replicas > 1 and not self.per_node:
            raise Invalid("all nodes see this tier already; replicas is for memory and local", "replicas")
        if not self.training_access and self.promote == "auto":
            raise Invalid(
                "training cannot fill a tier that it cannot reach; add promote: nightly", "training_access"
            )
        return self


def _find_driver(name: object) -> tuple[str, type[Driver]]:
    for spelling in (str(name), str(name).lower()):
        try:
            return spelling, driver_type(spelling)
        except KeyError:
            continue
        except ValueError as error:
            raise Invalid(str(error), "driver") from None
    fault = "it has no value" if name is None else f'unknown driver "{name}"'
    raise Invalid(f"{fault}; {suggest(name or '', driver_names())}", "driver")


class Policy(_Section):
    """One run's policy. `tierctl.load_policy` makes one from a file or a dict, with clearer errors."""

    run: Name
    timezone: Annotated[str, AfterValidator(_timezone)] = "UTC"
    save: Save = Field(default_factory=Save)
    tiers: tuple[TierPolicy, ...]

    @model_validator(mode="after")
    def _tiers_fit_together(self) -> "Policy":
        for index, tier in enumerate(self.tiers):
            for above in self.tiers[:index]:
                if above.name == tier.name:
                    raise Invalid(f'two tiers are named "{tier.name}"; rename one', "tiers", index, "name")
                if above.path == tier.path and _same_store(above, tier):
                    raise Invalid(same_path_message(above, tier), "tiers", index, "path")
            if index and tier.is_memory:
                raise Invalid("tiers go fastest first, so only the first can be in memory", "tiers", index)
        if not self.training_tiers:
            raise Invalid("training needs at least one tier that it can reach", "tiers")
        return self

    def tier(self, name: str) -> TierPolicy:
        return next(tier for tier in self.tiers if tier.name == name)

    @property
    def zone(self) -> tzinfo:
        """UTC needs no time zone database."""
        return timezone.utc if self.timezone == "UTC" else ZoneInfo(self.timezone)

    @property
    def training_tiers(self) -> list[TierPolicy]:
        return [tier for tier in self.tiers if tier.training_access]

    @property
    def home(self) -> TierPolicy:
        """Where the run's marks are always written."""
        return next((tier for tier in self.training_tiers if not tier.per_node), self.training_tiers[-1])

    def as_data(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_defaults=True)


def _same_store(a: TierPolicy, b: TierPolicy) -> bool:
    """Two servers can each have a bucket of one name. Other options do not make a store another."""

    def address(settings: Mapping[str, Any]) -> set[tuple[str, str]]:
        found = set()
        for key, value in settings.items():
            if isinstance(value, Mapping):
                found |= address(value)
            elif value and key in ("endpoint_url", "host", "port", "account_name"):
                found.add((key, str(value).rstrip("/")))
        return found

    return address(a.model_extra or {}) == address(b.model_extra or {})


def same_path_message(above: TierPolicy, tier: TierPolicy) -> str:
    where = without_password(above.path)
    return f'tiers "{above.name}" and "{tier.name}" are both at {where}; give each its own folder'
