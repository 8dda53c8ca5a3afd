"""Which paths of a state a restore should touch."""

from collections.abc import Collection, Iterable
from itertools import accumulate
from typing import Any

from tierctl.engine.state.flatten.tree import join
from tierctl.engine.state.flatten.wrappers import WRAPPERS, without_wrappers
from tierctl.errors import UsageError

Paths = str | Iterable[str] | None


class Selection:
    """A path such as "model" or "model.head" stands for itself and all below it."""

    def __init__(self, only: Paths = None, skip: Paths = None) -> None:
        self._only = None if only is None else _listed(only)
        self._skip = [] if skip is None else _listed(skip)
        self._unused = {*(self._only or ()), *self._skip}
        self._wanted, self._skipped = {*(self._only or ())}, {*self._skip}
        self._leading_there = {outer for name in self._wanted for outer in _and_above(name)}
        self.has_only = only is not None
        self.is_everything = not self.has_only and not self._skip

    def touches(self, path: str) -> bool:
        """Whether anything at or below `path` is selected."""
        if self.is_everything:
            return True
        self._unused.difference_update(_and_above(path))
        if self._wants(path) and not self._skips(path):
            return True
        self.pass_over(path)
        return False

    def would_touch(self, path: str) -> bool:
        """For a path as it was saved, and without counting as a use of any name."""
        forms = path, without_wrappers(path)
        return any(map(self._wants, forms)) and not any(map(self._skips, forms))

    def leaving(self, paths: Collection[str]) -> "Selection":
        """The same, but skipping these too. What `only` names within them is not missed."""
        selection = Selection(self._only, [*self._skip, *paths])
        selection._unused -= {
            name for name in selection._unused if any(_within(name, path) for path in paths)
        }
        return selection

    def pass_over(self, path: str) -> None:
        """Nothing below `path` will be visited, so what `skip` names there cannot be checked."""
        self._unused -= {name for name in self._skip if _within(name, path)}

    def paths_in_module(self, keys: Collection[Any], path: str) -> dict[Any, str]:
        """So that "model.head" names the same weights before and after the model is compiled."""
        names = [name[len(path) :] for name in (*(self._only or ()), *self._skip) if _within(name, path)]
        if names and all(WRAPPERS.isdisjoint(name.split(".")) for name in names):
            bare = {key: join(path, without_wrappers(key)) for key in keys}
            if len(set(bare.values())) == len(bare):
                return bare
        prefix = f"{path}." if path else ""
        return {key: f"{prefix}{key}" for key in keys}

    def _wants(self, path: str) -> bool:
        is_within = not self._wanted.isdisjoint(_and_above(path))
        return self._only is None or is_within or path in self._leading_there

    def _skips(self, path: str) -> bool:
        return not self._skipped.isdisjoint(_and_above(path))

    def require_all_used(self) -> None:
        """A misspelt name would otherwise restore too much or nothing, in silence."""
        if unknown := sorted(self._unused):
            raise UsageError(f"neither the state nor the checkpoint has {', '.join(map(repr, unknown))}")


def _listed(paths: str | Iterable[str]) -> list[str]:
    if not isinstance(paths, Iterable):
        raise UsageError(f'a path is text, like "model.head", not {paths!r:.60}')
    return [paths] if isinstance(paths, str) else [str(path) for path in paths]


def _and_above(path: str) -> list[str]:
    return list(accumulate(path.split("."), "{}.{}".format))


def _within(path: str, outer: str) -> bool:
    return path == outer or path.startswith(outer + ".")
