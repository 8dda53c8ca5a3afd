"""Applies a restore's `only` and `skip` options to the paths of a state."""

from collections.abc import Collection, Iterable
from itertools import accumulate
from typing import Any

from tierctl.engine.state.flatten.tree import join
from tierctl.engine.state.flatten.wrappers import WRAPPERS, without_wrappers
from tierctl.errors import UsageError

Paths = str | Iterable[str] | None


class Selection:
    """The paths that a restore selects. A path such as "model.head" includes everything below it.

    It tracks which of the given names have been seen, so that a misspelt one can be reported.
    """

    def __init__(self, only: Paths = None, skip: Paths = None) -> None:
        self._only = None if only is None else listed(only)
        self._skip = [] if skip is None else listed(skip)
        self._unused = {*(self._only or ()), *self._skip}
        self._wanted, self._skipped = {*(self._only or ())}, {*self._skip}
        self._ancestors = {outer for name in self._wanted for outer in with_ancestors(name)}
        self.skipped = self._skip
        """The names that the caller has skipped."""
        self.has_only = only is not None
        self.is_everything = not self.has_only and not self._skip

    def touches(self, path: str) -> bool:
        """Whether anything at or below `path` is selected. The names that match it count as seen."""
        if self.is_everything:
            return True
        self._unused.difference_update(with_ancestors(path))
        if self._wants(path) and not self._skips(path):
            return True
        self.ignore_below(path)
        return False

    @property
    def unused(self) -> list[str]:
        """The names that have matched nothing. A misspelt one would restore too much or too little."""
        return sorted(self._unused)

    def mark_seen(self, paths: Iterable[str]) -> None:
        """Notes that `paths` exist, so that the names that match them are not reported as misspelt."""
        for path in paths:
            self.touches(path)

    def would_touch(self, path: str) -> bool:
        """Like `touches`, but `path` may contain wrapper names, and nothing counts as seen."""
        if self.is_everything:
            return True
        forms = path, without_wrappers(path)
        return any(map(self._wants, forms)) and not any(map(self._skips, forms))

    def skipping(self, paths: Collection[str]) -> "Selection":
        """Returns a selection that also skips `paths`. Names at or below them count as seen."""
        selection = Selection(self._only, [*self._skip, *paths])
        selection.skipped = self.skipped
        selection._unused = {n for n in selection._unused if not any(is_within(n, path) for path in paths)}
        return selection

    def ignore_below(self, path: str) -> None:
        """Counts the skipped names below `path` as seen, because nothing there will be visited."""
        self._unused -= {name for name in self._skip if is_within(name, path)}

    def mark_seen_below(self, path: str) -> None:
        """Counts all names below `path` as seen, because the checkpoint lacks `path` as a whole."""
        self._unused -= {name for name in self._unused if is_within(name, path)}

    def paths_in_module(self, keys: Collection[Any], path: str) -> dict[Any, str]:
        """Returns the path of each key of the module at `path`.

        Wrapper names are left out unless the selection uses them, so that "model.head" selects the same
        weights before and after the model is compiled.
        """
        names = [name[len(path) :] for name in (*(self._only or ()), *self._skip) if is_within(name, path)]
        if names and all(WRAPPERS.isdisjoint(name.split(".")) for name in names):
            bare = {key: join(path, without_wrappers(key)) for key in keys}
            if len(set(bare.values())) == len(bare):
                return bare
        prefix = f"{path}." if path else ""
        return {key: f"{prefix}{key}" for key in keys}

    def _wants(self, path: str) -> bool:
        is_below = not self._wanted.isdisjoint(with_ancestors(path))
        return self._only is None or is_below or path in self._ancestors

    def _skips(self, path: str) -> bool:
        return not self._skipped.isdisjoint(with_ancestors(path))


def listed(paths: str | Iterable[str]) -> list[str]:
    if not isinstance(paths, Iterable):
        raise UsageError(f'a path is text, like "model.head", not {paths!r:.60}')
    return [paths] if isinstance(paths, str) else [str(path) for path in paths]


def with_ancestors(path: str) -> list[str]:
    return list(accumulate(path.split("."), "{}.{}".format))


def is_within(path: str, outer: str) -> bool:
    return path == outer or path.startswith(outer + ".")
