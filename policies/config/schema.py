"""The pydantic models of a policy and its tiers.

Each dumps to plain data that validates to an equal model.
"""

import os
from collections.abc import Iterable, Mapping
from datetime import timezone, tzinfo
from functools import cache, cached_property
from typing import Annotated, Any, Literal, cast
from zoneinfo import ZoneInfo

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from tierctl.policies.config.fields import (
    Count,
    Duration,
    Every,
    Invalid,
    Name,
    Price,
    Rate,
    Section,
    Size,
    known_zone,
    one_of,
    parse_state_paths,
    require_path,
    suggest,
)
from tierctl.policies.config.keep_rules import Keep as Keep
from tierctl.policies.config.keep_rules.best import Best as Best
from tierctl.policies.config.keep_rules.rule import Everything, KeepRule, Metric
from tierctl.policies.config.sections import Residency
from tierctl.policies.config.sections import Save as Save
from tierctl.tiers.driver import Driver, Options
from tierctl.tiers.drivers import driver_names, driver_type
from tierctl.tiers.residency import residency_problem
from tierctl.tiers.util.urls import without_password

MAX_TIERS = 64
DEFAULT_WEIGHTS = ("model",)
_SMALLEST_CAPACITY = 1000
"""In bytes: about the size of the manifest and the record of an empty state."""


@cache
def _only_the_last() -> Keep:
    return Keep(last=1)


@cache
def keep_nothing() -> Keep:
    """A section without rules, which a policy cannot spell."""
    return cast(Keep, Keep.model_construct())


class TierPolicy(Section):
    """One entry of `tiers`. Keys that are not fields of this model are the driver's options."""

    model_config = ConfigDict(extra="allow")

    name: Name
    driver: str
    path: str
    capacity: Size | None = None
    bandwidth: Rate | None = None
    timeout: Duration = 60.0
    every: Every | None = None
    promote: Annotated[Literal["auto", "nightly", "manual"], one_of("auto", "nightly", "manual")] = "auto"
    training_access: bool = True
    compress: Annotated[Literal["zstd", "none"], one_of("zstd", "none")] = "none"
    replicas: Count = 1
    keep: Keep | None = None
    keep_weights: Keep | None = None
    rto: Duration | None = None
    price: Price | None = None

    def __repr_args__(self) -> Any:
        """Hides the path's password and the driver's options, since scripts log their policies."""
        shown = {key: getattr(self, key) for key in type(self).model_fields}
        return (shown | {"path": without_password(self.path)}).items()

    @property
    def driver_type(self) -> type[Driver]:
        return driver_type(self.driver)

    @property
    def driver_options(self) -> Options:
        return self.driver_type.options_type.model_validate(self.model_extra)

    @cached_property
    def is_memory(self) -> bool:
        return self.driver_type.in_memory

    @cached_property
    def per_node(self) -> bool:
        return self.driver_type.per_node

    @property
    def rules(self) -> Keep | None:
        """The `keep` section in effect, or None if the tier keeps everything. Memory has `last: 1`."""
        if self.takes_only_weights:
            return keep_nothing()
        return self.keep or (_only_the_last() if self.is_memory else None)

    @property
    def takes_only_weights(self) -> bool:
        return self.keep_weights is not None and self.keep is None

    @property
    def keep_rules(self) -> list[KeepRule[Any]]:
        """The rules that choose the tier's checkpoints."""
        return keep.rules if (keep := self.rules) else [Everything(None)]

    @property
    def all_keep_rules(self) -> list[KeepRule[Any]]:
        """The rules of `keep` and of `keep_weights`. The tier has the weights of whatever one picks."""
        return [*self.keep_rules, *(self.keep_weights.rules if self.keep_weights else ())]

    @property
    def keep_metrics(self) -> list[Metric]:
        """The metrics that `keep_rules` read."""
        return [metric for rule in self.keep_rules for metric in rule.metrics()]

    @property
    def all_keep_metrics(self) -> list[Metric]:
        return [metric for rule in self.all_keep_rules for metric in rule.metrics()]

    @classmethod
    def known_keys(cls, data: Any) -> Iterable[str]:
        if not isinstance(data, Mapping) or "driver" not in data:
            return cls.model_fields
        return [*cls.model_fields, *_find_driver(data["driver"])[1].options_type.model_fields]

    @model_validator(mode="before")
    @classmethod
    def _normalise(cls, data: Any, info: ValidationInfo) -> Any:
        """Normalises the driver's name, a blank `keep` or `keep_weights`, and a relative path."""
        if not isinstance(data, Mapping) or "driver" not in data:
            return data
        name, driver = _find_driver(data["driver"])
        data = {**data, "driver": name}
        data |= {key: {} for key in ("keep", "keep_weights") if data.get(key, {}) is None}
        if isinstance(path := data.get("path"), str | os.PathLike):
            try:
                require_path(os.fspath(path))
                data["path"] = driver.resolve(
                    os.fspath(path), (info.context or {}).get("base") or os.getcwd()
                )
            except ValueError as error:
                raise Invalid(str(error), "path") from None
        return data

    @field_validator("capacity")
    @classmethod
    def _check_capacity(cls, capacity: int | None) -> int | None:
        if capacity is not None and capacity < _SMALLEST_CAPACITY:
            raise ValueError(f"no checkpoint fits into {capacity} bytes; give the unit, as in {capacity}GB")
        return capacity

    @model_validator(mode="after")
    def _check_settings(self) -> "TierPolicy":
        try:
            _ = self.driver_options
        except ValidationError as error:
            first = error.errors()[0]
            raise Invalid(first["msg"].removeprefix("Value error, "), *first["loc"]) from None
        if self.is_memory:
            if self.compress != "none":
                raise Invalid("the memory tier holds the snapshot itself; compress a lower tier", "compress")
            if self.keep_weights:
                raise Invalid(
                    "the memory tier holds whole snapshots; move this to a lower tier", "keep_weights"
                )
            for key, default in (("every", None), ("promote", "auto"), ("training_access", True)):
                if getattr(self, key) != default:
                    raise Invalid(f"every save goes to the memory tier; remove {key} from it", key)
        if self.replicas > 1 and not self.per_node:
            raise Invalid("all nodes see this tier already; replicas is for memory and local", "replicas")
        if not self.training_access and self.promote == "auto":
            raise Invalid(
                "training cannot fill a tier that it cannot reach; add promote: nightly", "training_access"
            )
        return self


def _find_driver(name: object) -> tuple[str, type[Driver]]:
    """Returns the registered name and the class of a driver, whose name may be in upper case."""
    for spelling in (str(name), str(name).lower()):
        try:
            return spelling, driver_type(spelling)
        except KeyError:
            continue
        except ValueError as error:
            raise Invalid(str(error), "driver") from None
    fault = "it has no value" if name is None else f'unknown driver "{name}"'
    raise Invalid(f"{fault}; {suggest(name or '', driver_names())}", "driver")


class Policy(Section):
    """One run's policy. `tierctl.load_policy` makes one from a file or a dict, with clearer errors."""

    run: Name
    timezone: Annotated[str, AfterValidator(known_zone)] = "UTC"
    save: Save = Field(default_factory=Save)
    weights: Annotated[tuple[str, ...], BeforeValidator(parse_state_paths)] = DEFAULT_WEIGHTS
    tiers: tuple[TierPolicy, ...]
    rto: Duration | None = None
    residency: Residency | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_blank_residency(cls, data: Any) -> Any:
        """Makes a blank `residency` an error. As None, it would allow every region."""
        is_blank = isinstance(data, Mapping) and data.get("residency", {}) is None
        return {**data, "residency": {}} if is_blank else data

    @field_validator("tiers", mode="before")
    @classmethod
    def _limit_tier_count(cls, tiers: Any) -> Any:
        if isinstance(tiers, list | tuple) and len(tiers) > MAX_TIERS:
            raise ValueError(f"a policy has at most {MAX_TIERS} tiers, and this has {len(tiers)}")
        return tiers

    @model_validator(mode="after")
    def _check_residency(self) -> "Policy":
        """Checks `residency` as far as the file allows.

        A driver that can look up its region is also checked later, before its first use.
        """
        for index, tier in enumerate(self.tiers):
            declared, regions = tier.driver_options.region, self.regions_for(tier)
            can_look_up = tier.driver_type.region is not Driver.region
            if (
                regions
                and (declared or not can_look_up)
                and (reason := residency_problem(regions, declared, None))
            ):
                raise Invalid(
                    f'tier "{tier.name}": {reason}', "tiers", index, *(["region"] if declared else [])
                )
        return self

    @model_validator(mode="after")
    def _check_tiers(self) -> "Policy":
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
        disks = [tier for tier in self.training_tiers if not tier.is_memory]
        if disks and all(tier.takes_only_weights for tier in disks):
            raise Invalid(
                "training could not resume from weights alone; add a keep such as {last: 2} beside this",
                *("tiers", self.tiers.index(disks[0]), "keep_weights"),
            )
        return self

    def tier(self, name: str) -> TierPolicy:
        return next(tier for tier in self.tiers if tier.name == name)

    def rto_of(self, tier: TierPolicy) -> float | None:
        """The longest that a restore from the tier may take, in seconds."""
        return tier.rto or self.rto

    def regions_for(self, tier: TierPolicy) -> tuple[str, ...] | None:
        """The regions allowed for the tier, or None if `residency` does not apply to it.

        A per-node tier is on the machine that produces the data, so it is checked only if it has a `region`.
        """
        is_exempt = tier.per_node and not tier.driver_options.region
        return self.residency.regions if self.residency and not is_exempt else None

    @property
    def keeps_weights(self) -> bool:
        """Whether saves store their weights apart, so that a tier can keep them without the rest."""
        return any(tier.keep_weights for tier in self.tiers)

    @property
    def zone(self) -> tzinfo:
        """The policy's time zone. UTC works without a time zone database."""
        return timezone.utc if self.timezone == "UTC" else ZoneInfo(self.timezone)

    @property
    def training_tiers(self) -> list[TierPolicy]:
        return [tier for tier in self.tiers if tier.training_access]

    @property
    def home(self) -> TierPolicy:
        """The tier to which the run's marks are always written."""
        return next((tier for tier in self.training_tiers if not tier.per_node), self.training_tiers[-1])

    def as_data(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_defaults=True)


def _same_store(a: TierPolicy, b: TierPolicy) -> bool:
    """Whether two tiers name the same server. Two servers can each have a bucket of the same name."""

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
