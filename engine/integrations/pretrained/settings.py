"""Copies an object's settings, so that the next save can tell cheaply whether they have changed."""

import dataclasses
from enum import Enum
from typing import Any

from tierctl.engine.state.flatten.tree import SCALARS


def settings_of(value: Any) -> object:
    """A comparable deep copy of containers and configs. Any other object is represented by its identity."""
    if type(value) in SCALARS or isinstance(value, Enum):
        return value
    if isinstance(value, dict):
        is_flat = SCALARS.issuperset(map(type, value.values()))  # As a classifier's many labels are.
        return dict(value) if is_flat else {key: settings_of(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return list(map(settings_of, value))
    is_config = dataclasses.is_dataclass(type(value)) or hasattr(type(value), "to_diff_dict")
    return settings_of(getattr(value, "__dict__", None)) if is_config else id(value)
