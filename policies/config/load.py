"""Loads a Policy from a YAML file or a dict. Errors say where the policy is wrong and how to correct it."""

import os
from collections.abc import Mapping
from concurrent.futures import wait
from functools import partial
from typing import Any

import yaml
from pydantic import SecretStr, ValidationError
from pydantic_core import ErrorDetails

from tierctl.errors import PolicyError
from tierctl.policies.config.drill_override import with_drill_override
from tierctl.policies.config.env_vars import MAX_SIZE, Expansion
from tierctl.policies.config.fields import NOTHING, Invalid
from tierctl.policies.config.keep_rules import RULES
from tierctl.policies.config.schema import Policy, same_path_message
from tierctl.policies.config.yaml_text import Place, YamlError, read_yaml
from tierctl.tiers.locations import FolderId, folder_id, folder_of
from tierctl.tiers.util.log import log
from tierctl.tiers.util.threads import spawn
from tierctl.tiers.util.urls import censored, without_password

PolicySource = str | os.PathLike[str] | Mapping[str, Any] | Policy

_EXAMPLES: dict[str | int, str] = {"keep": "{last: 3}", "keep_weights": "{daily: 30}", "save": "{every: 30m}"}
_EXAMPLES.update({rule.key: rule.example for rule in RULES if rule.example})
_MAX_ERRORS = 20


def load_policy(source: PolicySource) -> Policy:
    """Loads a policy from a path or a dict. Raises PolicyError, with the file and line if known."""
    if isinstance(source, Policy):
        return with_drill_override(source)
    if isinstance(source, Mapping):
        return _validate(source, os.getcwd(), "policy", {})
    if not isinstance(source, str | os.PathLike):
        raise PolicyError(f"a policy is a path, a dict or a tierctl.Policy, not {type(source).__name__}")
    path = os.path.expanduser(source)
    if "://" in path:
        raise PolicyError(f"{without_password(path)} is a URL; here, a policy is a file on this machine")
    return parse_policy(_read_file(path), path)


def parse_policy(raw: bytes, path: str) -> Policy:
    """Parses the bytes of a policy file. `path` is the base of relative paths, and appears in errors."""
    if len(raw) > MAX_SIZE:
        raise PolicyError(f"{path}: a policy is at most 1 MiB; is this the right file?")
    try:
        data, lines = read_yaml(raw)
    except YamlError as error:
        raise PolicyError(f"{path}:{error.line}: {error}") from None
    return _validate(data, os.path.dirname(os.path.abspath(path)), path, lines)


def dump_policy(policy: Policy) -> str:
    """Returns YAML that loads as this policy on any machine, without the values that may be secret."""

    def escaped(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: escaped(item) for key, item in value.items()}
        if isinstance(value, list):
            return [escaped(item) for item in value]
        return without_password(value).replace("$", "$$") if isinstance(value, str) else value

    data = policy.as_data()
    for tier, entry in zip(policy.tiers, data["tiers"], strict=True):
        for key, value in tier.driver_options:
            if key == "options" or isinstance(value, SecretStr):
                entry.pop(key, None)
    return yaml.safe_dump(escaped(data), sort_keys=False, allow_unicode=True)


def _read_file(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(MAX_SIZE + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise PolicyError(f'cannot read the policy {path}: {reason}; "tierctl init" writes one') from None


def _validate(data: Any, base: str, origin: str, lines: Mapping[Place, int]) -> Policy:
    """Expands variables and builds the Policy. `origin` and `lines` locate each error."""
    expansion = Expansion()

    def located(place: Place, message: str) -> str:
        place = _as_written(place, lines)
        line = next((lines[place[:end]] for end in range(len(place), -1, -1) if place[:end] in lines), None)
        keys = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in place).lstrip(".")
        where = f"{origin}:{line}" if line else origin
        return ": ".join(filter(None, [where, keys, censored(message, expansion.secrets)]))

    if not isinstance(data, Mapping):
        raise PolicyError(located((), 'a policy needs the keys "run" and "tiers"; "tierctl init" writes one'))
    settings = {key: item for key, item in data.items() if not (isinstance(key, str) and key[:2] == "x-")}
    try:
        policy = Policy.model_validate(expansion.expand(settings), context={"base": base})
        _refuse_aliased_paths(policy)
    except ValidationError as error:
        details = error.errors()[:_MAX_ERRORS]
        raise PolicyError("\n".join(located(*_explain(detail)) for detail in details)) from None
    except Invalid as error:
        raise PolicyError(located(error.place, str(error))) from None
    return with_drill_override(policy)


def _as_written(place: Place, lines: Mapping[Place, int]) -> Place:
    """Drops from `place` the list index that validation adds where the file has a single entry."""
    written: Place = ()
    for key in place:
        if isinstance(key, str) or not lines or (*written, key) in lines:
            written = (*written, key)
    return written


def _explain(detail: ErrorDetails) -> tuple[Place, str]:
    """Turns a pydantic error into the path of the wrong key and a message."""
    place, cause = detail["loc"], detail.get("ctx", {}).get("error")
    if cause is not None:
        return (*place, *getattr(cause, "place", ())), str(cause)
    if detail["type"] == "missing":
        return place[:-1], f'"{place[-1]}" is missing; add it'
    mapping = f"keys and values, like {_EXAMPLES.get(place[-1] if place else '', '{key: value}')}"
    expected = {
        "model_type": mapping,
        "dict_type": mapping,
        "tuple_type": 'a list, each entry starting with "- "',
        "string_type": "text",
        "bool_parsing": "true or false",
        "bool_type": "true or false",
    }
    if detail["type"] in expected:
        is_unquoted = detail["type"] == "string_type" and isinstance(detail["input"], Mapping | list)
        advice = "; put quotes around text with [ or {" if is_unquoted else ""
        return place, f"expected {expected[detail['type']]}, but found {_describe(detail['input'])}{advice}"
    return place, detail["msg"]


def _describe(value: object) -> str:
    """Describes a wrong value. It omits the content of a list or a mapping, which may be a secret."""
    if isinstance(value, Mapping | list):
        return "a list" if isinstance(value, list) else "keys"
    return NOTHING if value is None else repr(value)


def _refuse_aliased_paths(policy: Policy) -> None:
    """Refuses two paths to one local folder. `tiers.locations` checks all other storage."""
    folders = {
        index: spawn(partial(folder_id, path))
        for index, tier in enumerate(policy.tiers)
        if (path := folder_of(tier.path, policy.run))
    }
    wait(folders.values(), timeout=1)  # A dead mount must not stop the policy from loading.
    seen: dict[FolderId, int] = {}
    for index, folder in folders.items():
        if not folder.done() or folder.exception():
            log.debug("could not compare the folder of tier %s with the others", policy.tiers[index].name)
        elif (first := seen.setdefault(folder.result(), index)) != index:
            raise Invalid(same_path_message(policy.tiers[first], policy.tiers[index]), "tiers", index, "path")
