"""The arguments `strict`, `rename` and `resize`, which say how a state may differ from its checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tierctl.engine.state.flatten.selection import Paths, listed, with_ancestors
from tierctl.engine.state.flatten.wrappers import without_wrappers
from tierctl.errors import UsageError

Rename = Mapping[str, str]
"""The present path for each saved path."""


@dataclass(frozen=True)
class Changes:
    """The checked arguments, and what else decides whether they apply to a checkpoint."""

    strict: bool = True
    rename: Rename = field(default_factory=dict)
    resize: tuple[str, ...] = ()
    has_source: bool = False
    """Whether the restore was given a `source`."""
    is_for_source: bool = False
    """Whether the checkpoint is that source, and not one of the run's own."""
    in_state: frozenset[str] = frozenset()
    """The paths in `rename` and `resize` that the state has on some rank."""

    @classmethod
    def of(cls, strict: Any, rename: Any, resize: Paths, *, has_source: bool = False) -> "Changes":
        """Builds the changes from the caller's arguments. Raises `UsageError` for an invalid one."""
        if not isinstance(strict, bool):
            raise UsageError(f"strict is True or False, not {strict!r:.60}")
        if not isinstance(rename, Mapping | None):
            example = '{"model.fc": "model.head"}'
            raise UsageError(f"rename maps saved paths to present ones, like {example}, not {rename!r:.60}")
        entries = {_checked(old): _checked(new) for old, new in (rename or {}).items()}
        return cls(strict, entries, () if resize is None else (*map(_checked, listed(resize)),), has_source)

    @property
    def are_given(self) -> bool:
        return bool(not self.strict or self.rename or self.resize)

    @property
    def may_keep_live_values(self) -> bool:
        """Whether a checkpoint may fill only a part of what the restore selects."""
        return bool(not self.strict or self.resize)

    def resizes(self, path: str) -> bool:
        """Whether `resize` names `path`, or something that contains it."""
        return bool(self.resize) and not self._resized.isdisjoint(with_ancestors(bare_path(path)))

    @cached_property
    def _resized(self) -> frozenset[str]:
        return frozenset(self.resize)


def bare_path(path: str) -> str:
    """Returns `path` without the names that wrappers such as DDP add below its top-level key."""
    key, dot, rest = path.partition(".")
    return key + dot + without_wrappers(rest)


def _checked(path: object) -> str:
    if not isinstance(path, str) or "" in path.split("."):
        raise UsageError(f'a path in rename or resize is text, like "model.head", not {path!r:.60}')
    return bare_path(path)
