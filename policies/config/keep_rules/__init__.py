"""The keep rules, and `Keep`, the section of a tier's policy that sets them.

To add a rule, subclass `rule.KeepRule` in a new file of this folder, and add a line to `_REGISTERED`.
The policy model, the JSON Schema, the planner, sizing and the simulator all read that list.
"""

from functools import cached_property
from pkgutil import resolve_name
from typing import Any

from pydantic import Field, create_model, model_validator

from tierctl.policies.config.fields import Section
from tierctl.policies.config.keep_rules.rule import KeepRule

# As "file:Class". The keys of the schema and the reasons in `tierctl ls` appear in this order.
_REGISTERED = (
    "last:Last",
    "calendar:Hourly",
    "calendar:Daily",
    "calendar:Weekly",
    "calendar:Monthly",
    "within:Within",
    "best:BestOf",
    "milestones:Milestones",
)

RULES: list[type[KeepRule[Any]]] = [resolve_name(f"{__name__}.{name}") for name in _REGISTERED]

_FIELDS: dict[str, Any] = {
    rule.key: (rule.setting, Field(rule.unset, description=rule.description)) for rule in RULES
}
_Settings: Any = create_model("_Settings", __base__=Section, **_FIELDS)


class Keep(_Settings):  # type: ignore[misc]
    """A tier's `keep` section, with one field for each rule."""

    @model_validator(mode="after")
    def _require_a_rule(self) -> "Keep":
        if not self.rules:
            raise ValueError("without a rule, it would keep nothing; add one such as last: 3, or remove it")
        return self

    @cached_property
    def rules(self) -> list[KeepRule[Any]]:
        """The rules that this section sets."""
        return [rule(value) for rule in RULES if (value := getattr(self, rule.key))]
