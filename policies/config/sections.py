"""The `save` and `residency` sections of a policy."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, PlainSerializer, PlainValidator, model_validator

from tierctl.policies.config import units
from tierctl.policies.config.fields import Duration, Invalid, Section, as_list, one_of
from tierctl.policies.config.units import Interval


def interval_or_auto(value: object) -> Interval | Literal["auto"]:
    return "auto" if str(value).strip().lower() == "auto" else units.parse_interval(value)


class Save(Section):
    """When and how the job saves."""

    every: Annotated[
        Interval | Literal["auto"], PlainValidator(interval_or_auto), PlainSerializer(str, return_type=str)
    ] = Interval(seconds=1800)
    mtbf: Duration | None = None
    min_interval: Duration = 60.0
    max_interval: Duration = 4 * 3600.0
    snapshot: Annotated[Literal["eager", "lazy"], one_of("eager", "lazy")] = "eager"
    check_finite: bool = True
    incremental: bool = False
    timeout: Duration = 600.0
    on_signal: Annotated[
        tuple[Annotated[str, BeforeValidator(units.parse_signal)], ...], BeforeValidator(as_list)
    ] = ()
    grace: Duration = 30.0

    @model_validator(mode="after")
    def _check_auto_interval(self) -> "Save":
        bounds = [key for key in ("min_interval", "max_interval") if key in self.model_fields_set]
        if self.every != "auto" and bounds:
            raise Invalid("it is a bound of every: auto; set that, or remove this", bounds[0])
        if self.every == "auto" and not self.mtbf:
            raise Invalid("auto needs the mean time between failures; add one like mtbf: 48h", "every")
        if self.min_interval > self.max_interval:
            low, high = map(units.spell_duration, (self.min_interval, self.max_interval))
            raise Invalid(f"min_interval is {low}, which is more than the max_interval of {high}", bounds[0])
        return self


class Residency(Section):
    """The regions in which tiers may store data."""

    regions: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], BeforeValidator(as_list)]

    @model_validator(mode="after")
    def _require_a_region(self) -> "Residency":
        if not self.regions:
            raise Invalid(
                "an empty list would refuse every tier; name a region, or remove residency", "regions"
            )
        return self
