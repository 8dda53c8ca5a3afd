"""A restore's `strict`, `rename` and `resize` arguments, which say how the state may differ from a checkpoint."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tierctl.engine.state.flatten.selection import Paths, listed
from tierctl.errors import UsageError

Rename = Mapping[str, str]
"""The present path for each saved path."""


@dataclass(frozen=True)
class Changes:
    """The checked arguments, and what the restore has found out about the paths in them."""

    strict: bool = True
    rename: Rename = field(default_factory=dict)
    resize: tuple[str, ...] = ()
    is_for_source: bool = False
    """Whether the checkpoint is a `source`, and not one of the run's own."""
    in_state: frozenset[str] = frozenset()
    """The paths of `rename` and `resize` that the state has on some rank."""

    @classmethod
    def of(cls, strict: Any, rename: Any, resize: Paths) -> "Changes":
        """Builds the changes from the caller's arguments. Raises `UsageError` for an invalid one."""
        if not isinstance(strict, bool):
            raise UsageError(f"strict is True or False, not {strict!r:.60}")
        rename = {} if rename is None else rename
        if not isinstance(rename, Mapping):
            example = '{"model.fc": "model.head"}'
            raise UsageError(f"rename maps saved paths to present ones, like {example}, not {rename!r:.60}")
        paths = () if resize is None else tuple(listed(resize))
        for path in (*rename, *rename.values(), *paths):
            if not isinstance(path, str) or "" in path.split("."):
                raise UsageError(f'a path in rename or resize is text, like "model.head", not {path!r:.60}')
        return cls(strict, dict(rename), paths)

    @property
    def are_given(self) -> bool:
        return bool(not self.strict or self.rename or self.resize)


def digest_of(rename: Iterable[tuple[str, str]]) -> str:
    """Returns the short name under which a manifest lists these entries of a `rename`."""
    return hashlib.sha256(json.dumps(sorted(rename)).encode()).hexdigest()[:16]
