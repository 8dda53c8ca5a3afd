"""Turns a YAML file or a dict into a Policy, or says where it is wrong and how to mend it."""

import os
from collections.abc import Mapping
from concurrent.futures import wait
from functools import partial
from typing import Any

import yaml
from pydantic import SecretStr, ValidationError
from pydantic_core import ErrorDetails

from tierctl.errors import PolicyError
from tierctl.policies.config.drill_override import diverted
from tierctl.policies.config.env_vars import MAX_SIZE, Expansion
from tierctl.policies.config.fields import NOTHING, Invalid
from tierctl.policies.config.schema import Policy, same_path_message
from tierctl.policies.config.yaml_text import Place, YamlError, read_yaml
from tierctl.tiers.locations import FolderId, folder_id, folder_of
from tierctl.tiers.util.threads import spawn
from tierctl.tiers.util.urls import censored, without_password

PolicySource = str | os.PathLike[str] | Mapping[str, Any] | Policy

_EXAMPLES: dict[str | int, str] = {"keep": "{last: 3}", "save": "{every: 30m}", "milestones": "{step: 1000}"}
_MOST_FAULTS = 20


def load_policy(source: PolicySource) -> Policy:
    """Raises PolicyError, with the file and line where there is one."""
    if isinstance(source, Policy):
        return diverted(source)
    if isinstance(source, Mapping):
        return _validate(source, os.getcwd(), "policy", {})
    if not isinstance(source, str | os.PathLike):
        raise PolicyError(f"a policy is a path, a dict or a tierctl.Policy, not {type(source).__name__}")
    path = os.path.expanduser(source)
    if "://" in path:
        raise PolicyError(f"{without_password(path)} is a URL; here, a policy is a file on this machine")
    return parse_policy(_read_file(path), path)


def parse_policy(raw: bytes, path: str) -> Policy:
    """`path` is where the bytes came from."""
    if len(raw) > MAX_SIZE:
        raise PolicyError(f"{path}: a policy is at most 1 MiB; is this the right file?")
    try:
        data, lines = read_yaml(raw)
    except YamlError as error:
        raise PolicyError(f"{path}:{error.line}: {error}") from None
    return _validate(data, os.path.dirname(os.path.abspath(path)), path, lines)


def dump_policy(policy: Policy) -> str:
    """YAML that loads as this policy anywhere. What might hold a secret is left out."""

    def literal(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: literal(item) for key, item in value.items()}
        if isinstance(value, list):
            return [literal(item) for item in value]
        return without_password(value).replace("$", "$$") if isinstance(value, str) else value

    data = policy.as_data()
    for tier, entry in zip(policy.tiers, data["tiers"], strict=True):
        for key, value in tier.driver_options:
            if key == "options" or isinstance(value, SecretStr):
                entry.pop(key, None)
    return yaml.safe_dump(literal(data), sort_keys=False, allow_unicode=True)


def _read_file(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(MAX_SIZE + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise PolicyError(f'cannot read the policy {path}: {reason}; "tierctl init" writes one') from None


def _validate(data: Any, base: str, origin: str, lines: Mapping[Place, int]) -> Policy:
    expansion = Expansion()

    def report(place: Place, message: str) -> str:
        place = _as_written(place, lines)
        line = next((lines[place[:end]] for end in range(len(place), -1, -1) if place[:end] in lines), None)
        keys = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in place).lstrip(".")
        where = f"{origin}:{line}" if line else origin
        return ": ".join(filter(None, [where, keys, censored(message, expansion.secrets)]))

    if not isinstance(data, Mapping):
        raise PolicyError(report((), 'a policy needs the keys "run" and "tiers"; "tierctl init" writes one'))
    settings = {key: item for key, item in data.items() if not (isinstance(key, str) and key[:2] == "x-")}
    try:
        policy = Policy.model_validate(expansion.of(settings), context={"base": base})
        _refuse_aliased_paths(policy)
    except ValidationError as error:
        faults = error.errors()[:_MOST_FAULTS]
        raise PolicyError("\n".join(report(*_explain(fault)) for fault in faults)) from None
    except Invalid as error:
        raise PolicyError(report(error.place, str(error))) from None
    return diverted(policy)


def _as_written(place: Place, lines: Mapping[Place, int]) -> Place:
    """Without the index that the schema gives to a single entry which stands for a list of one."""
    written: Place = ()
    for key in place:
        if isinstance(key, str) or not lines or (*written, key) in lines:
            written = (*written, key)
    return written


def _explain(fault: ErrorDetails) -> tuple[Place, str]:
    place, cause = fault["loc"], fault.get("ctx", {}).get("error")
    if cause is not None:
        return (*place, *getattr(cause, "place", ())), str(cause)
    if fault["type"] == "missing":
        return place[:-1], f'"{place[-1]}" is missing; add it'
    mapping = f"keys and values, like {_EXAMPLES.get(place[-1] if place else '', '{key: value}')}"
    expected = {
        "model_type": mapping,
        "dict_type": mapping,
        "tuple_type": 'a list, each entry starting with "- "',
        "string_type": "text",
        "bool_parsing": "true or false",
    }
    if fault["type"] in expected:
        return place, f"expected {expected[fault['type']]}, but found {_describe(fault['input'])}"
    return place, fault["msg"]


def _describe(value: object) -> str:
    """Without what a list or a mapping holds, which may be a secret in the wrong place."""
    if isinstance(value, Mapping | list):
        return f"{'a list' if isinstance(value, list) else 'keys'}; put quotes around text with [ or {{"
    return NOTHING if value is None else repr(value)


def _refuse_aliased_paths(policy: Policy) -> None:
    """Refuses two paths to one folder, with the line. For all other storage, see `tiers.locations`."""
    folders = {
        index: spawn(partial(folder_id, path))
        for index, tier in enumerate(policy.tiers)
        if (path := folder_of(tier.path, policy.run))
    }
    wait(folders.values(), timeout=1)  # A dead mount must not stop the policy from loading.
    seen: dict[FolderId, int] = {}
    for index, folder in folders.items():
        if (
            folder.done()
            and not folder.exception()
            and (first := seen.setdefault(folder.result(), index)) != index
        ):
            raise Invalid(same_path_message(policy.tiers[first], policy.tiers[index]), "tiers", index, "path")
