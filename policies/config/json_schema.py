"""Generates the JSON Schema of the policy file from the policy's models, for editors.

The schema accepts every spelling that the loader accepts. Only the loader checks what depends on several
values.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from tierctl.policies.config import fields, keep_rules, units
from tierctl.policies.config.schema import MAX_TIERS, Policy, TierPolicy
from tierctl.policies.config.sections import interval_or_auto
from tierctl.tiers.driver import Driver
from tierctl.tiers.util.sizes import SIZE

Schema = dict[str, Any]

_DESCRIPTIONS = {
    "Policy": {
        "run": "The run's folder on every tier. A new name starts a new run.",
        "timezone": "An IANA name such as Europe/Paris, for calendar rules and a tier's every.",
        "save": "When and how the job saves.",
        "weights": "The keys of the state that keep_weights keeps.",
        "tiers": "The storage tiers, fastest first.",
        "rto": "How long a restore may take, for drill and size.",
        "residency": "The regions that the tiers may be in.",
    },
    "Save": {
        "every": "When ckpt.due(step) is true: a duration, a number of steps, or auto beside mtbf.",
        "mtbf": "The mean time between failures, for every: auto and for sizing.",
        "min_interval": "The shortest interval that every: auto may choose.",
        "max_interval": "The longest interval that every: auto may choose.",
        "snapshot": "eager captures all before save returns; lazy copies parameters and optimizer state "
        "during the next forward and backward pass.",
        "check_finite": "Whether NaN or infinity in a trainable parameter marks a checkpoint as diverged.",
        "incremental": "Whether tensors that have not changed are stored only once on each tier.",
        "timeout": "How long to wait for a mover that makes no progress, or for a rank that does not come.",
        "on_signal": "The signal that means preemption, or a list of them.",
        "grace": "How long the job has after that signal.",
    },
    "TierPolicy": {
        "name": "Unique among the tiers.",
        "driver": "memory and local belong to one node; all nodes see the others.",
        "path": "A folder, relative to this file, or a URL. Checkpoints go into <path>/<run>/.",
        "capacity": "The most that this run's copies may take up; on memory and local, for each node.",
        "bandwidth": "The most bytes a second for each copy to or from the tier, on each node.",
        "timeout": "How long the tier may go without answering before it counts as unreachable.",
        "every": "Offers the tier only the first checkpoint of each interval.",
        "promote": "Who fills it. auto: the job. nightly: tierctl archive. manual: tierctl promote.",
        "training_access": "false if training nodes cannot reach the tier.",
        "compress": "How new copies are compressed. Not on memory.",
        "replicas": "On memory and local: how many nodes store each part.",
        "keep": "A copy stays if any rule keeps it. Without keep, all stay; on memory, the last.",
        "keep_weights": "The rules of keep, for weights alone. Without keep, the tier takes only weights.",
        "rto": "How long a restore from this tier may take.",
        "price": "Of storage for a month, in any currency, for size.",
    },
    "Residency": {"regions": "The regions that are allowed; * is a wildcard."},
}
"""The help for each key, by model. Keep rules and drivers define their own."""

_SCALAR = ["string", "number", "boolean"]
"""The loader reads all of these as text, while an editor takes `run: 2026` for a number."""
_WITH_VARIABLE = r"\$\{"


def json_schema(drivers: Mapping[str, type[Driver]]) -> Schema:
    """Returns the schema for a policy with these drivers, in draft 7, which all editors support."""
    option_types = dict.fromkeys(driver.options_type for driver in drivers.values())
    models: list[type[BaseModel]] = [Policy, *option_types]
    references, whole = models_json_schema(
        [(model, "validation") for model in models],
        ref_template="#/definitions/{model}",
        schema_generator=_Generator,
    )
    definitions = whole["$defs"]

    def definition_of(model: type[BaseModel]) -> Schema:
        found: Schema = definitions[references[model, "validation"]["$ref"].rpartition("/")[2]]
        return found

    tier, policy = definitions["TierPolicy"], definitions.pop("Policy")
    tier["properties"]["driver"] = _choice(drivers) | {"description": _DESCRIPTIONS["TierPolicy"]["driver"]}
    tier["additionalProperties"] = True
    tier["allOf"] = [
        {
            "if": {"properties": {"driver": {"pattern": _any_case(re.escape(name))}}, "required": ["driver"]},
            "then": references[driver.options_type, "validation"],
        }
        for name, driver in drivers.items()
    ]
    for options in map(definition_of, option_types):
        options["properties"] = dict.fromkeys(TierPolicy.model_fields, True) | options["properties"]
    definitions["Keep"]["minProperties"] = 1
    policy["properties"]["tiers"] |= {"minItems": 1, "maxItems": MAX_TIERS}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "tierctl policy",
        **policy,
        "patternProperties": {"^x-": {"description": "Ignored: a place for YAML anchors."}},
        "definitions": definitions,
    }


def _any_case(pattern: str, also: str = "") -> str:
    """Makes `pattern` match a whole value in any letter case. JSON Schema patterns have no flags."""

    def either_case(match: re.Match[str]) -> str:
        piece = match[0]
        if piece.isalpha():
            return f"[{piece.lower()}{piece.upper()}]"
        return piece if piece[0] == "\\" else piece[:-1] + "".join(filter(str.isalpha, piece)).upper() + "]"

    caseless = re.sub(r"\\.|\[[^\]]*\]|[A-Za-z]", either_case, pattern)
    return rf"^\s*(?:{caseless})\s*$" + (f"|{also}" if also else "")


def _text_form(pattern: str, *examples: object, number: str | None = None) -> Schema:
    """The schema of text that matches `pattern`.

    `number` is the JSON type of a number that is allowed too.
    """
    return {
        **({"type": ["string", number], "minimum": 1} if number else {"type": "string"}),
        "pattern": _any_case(pattern, _WITH_VARIABLE),
        "examples": list(examples),
        # The language server for YAML shows this in place of the pattern.
        "patternErrorMessage": f"Write it like {' or '.join(map(str, examples))}.",
    }


def _choice(words: Iterable[str]) -> Schema:
    """The schema of one of `words`. An enum would be case-sensitive; editors offer the examples instead."""
    words = list(words)
    return _text_form("|".join(map(re.escape, words)), *words)


_INTERVAL = f"{units.DURATION.pattern}|{units.STEPS.pattern}"
_STATE_PATH = {"type": _SCALAR, "pattern": f"^{fields.STATE_PATH.pattern}$"}
_FORMS: dict[object, Schema] = {
    fields.parse_state_paths: {
        "anyOf": [_STATE_PATH, {"type": "array", "items": _STATE_PATH, "minItems": 1}]
    },
    fields.parse_name: {"type": _SCALAR, "pattern": rf"^[^-./\\*?\[\]][^/\\*?\[\]]*$|{_WITH_VARIABLE}"},
    units.parse_count: _text_form(units.COUNT.pattern, 3, "10k", number="integer"),
    units.parse_size: _text_form(SIZE.pattern, "80GB", "1.5TiB", number="number"),
    units.parse_rate: _text_form(units.RATE.pattern, "2GB/s", number="number"),
    units.parse_price: _text_form(units.PRICE.pattern, "23/TB", "0.023/GB"),
    units.parse_duration: _text_form(units.DURATION.pattern, "90s", "1h30m", "2d"),
    units.parse_interval: _text_form(_INTERVAL, "1h", "500 steps"),
    interval_or_auto: _text_form(f"{_INTERVAL}|auto", "30m", "500 steps", "auto"),
    units.parse_signal: _text_form(r"\w+", "SIGTERM", "SIGUSR1", number="integer"),
}
"""The schema of the input of each parser that the models use."""


class _Generator(GenerateJsonSchema):
    """Describes the input that a file may have, where pydantic would describe the parsed value."""

    def function_plain_schema(self, schema: Any) -> Schema:
        return dict(_FORMS.get(schema["function"]["function"], {}))

    def function_before_schema(self, schema: Any) -> Schema:
        parser = schema["function"]["function"]
        if parser in _FORMS:
            return dict(_FORMS[parser])
        inner = super().function_before_schema(schema)
        if parser is fields.as_list:
            return {"anyOf": [inner["items"], inner]}
        return inner

    def str_schema(self, schema: Any) -> Schema:
        return super().str_schema(schema) | {"type": _SCALAR}

    def int_schema(self, schema: Any) -> Schema:
        """Allows text too, because a driver's own parser may accept any."""
        return super().int_schema(schema) | {"type": ["number", "string"]}

    float_schema = int_schema

    def bool_schema(self, schema: Any) -> Schema:
        return {
            "anyOf": [{"enum": [True, False, 0, 1]}, _text_form("true|false|yes|no|on|off|[tfyn01]", "false")]
        }

    def literal_schema(self, schema: Any) -> Schema:
        words = schema["expected"]
        return _choice(words) if all(isinstance(w, str) for w in words) else super().literal_schema(schema)

    def nullable_schema(self, schema: Any) -> Schema:
        """Allows null, which leaves a key unset, except for a section, which must not be blank."""
        inner = self.generate_inner(schema["schema"])
        return inner if "$ref" in inner else {"anyOf": [inner, {"type": "null"}]}

    def default_schema(self, schema: Any) -> Schema:
        return self.generate_inner(schema["schema"])

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def model_schema(self, schema: Any) -> Schema:
        model, found = schema["cls"], super().model_schema(schema)
        in_keep = model.__module__.startswith(keep_rules.__name__)
        found.pop("title", None)
        found.pop("description", None)
        defaults = model.model_construct().model_dump(mode="json", warnings=False)
        for key, entry in found["properties"].items():
            if "$ref" in entry:  # Draft 7 ignores the keys beside a $ref.
                entry["allOf"] = [{"$ref": entry.pop("$ref")}]
            elif in_keep and {"type": "null"} in entry.get("anyOf", ()):  # The loader refuses a blank rule.
                entry |= entry.pop("anyOf")[0]
            if description := _DESCRIPTIONS.get(model.__name__, {}).get(key):
                entry.setdefault("description", description)
            if isinstance(defaults.get(key), str | int):
                entry["default"] = defaults[key]
        return found | {"additionalProperties": False}
