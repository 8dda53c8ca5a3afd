"""Which paths of a state a restore should touch."""

from collections.abc import Iterable

from tierctl.errors import UsageError

Paths = str | Iterable[str] | None


class Selection:
    """A path such as "model" or "model.head" stands for itself and all below it."""

    def __init__(self, only: Paths = None, skip: Paths = None) -> None:
        self._only = None if only is None else _listed(only)
        self._skip = _listed(skip or ())
        self._unused = {*(self._only or ()), *self._skip}
        self.has_only = only is not None
        self.is_everything = not self.has_only and not self._skip

    def touches(self, path: str) -> bool:
        """Whether anything at or below `path` is selected."""
        if self.is_everything:
            return True
        self._unused -= {name for name in self._unused if _within(path, name)}
        wanted = self._only is None or any(_within(path, name) or _within(name, path) for name in self._only)
        if wanted and not any(_within(path, name) for name in self._skip):
            return True
        self.pass_over(path)
        return False

    def pass_over(self, path: str) -> None:
        """Nothing below `path` will be visited, so what `skip` names there cannot be checked."""
        self._unused -= {name for name in self._skip if _within(name, path)}

    def words_below(self, path: str) -> set[str]:
        """The pieces of the names that lead into `path`."""
        names = (name for name in (*(self._only or ()), *self._skip) if _within(name, path))
        return {word for name in names for word in name[len(path) + 1 :].split(".")}

    def require_all_used(self) -> None:
        """A misspelt name would otherwise restore too much or nothing, in silence."""
        if unknown := sorted(self._unused):
            raise UsageError(f"neither the state nor the checkpoint has {', '.join(map(repr, unknown))}")


def _listed(paths: str | Iterable[str]) -> list[str]:
    return [paths] if isinstance(paths, str) else [str(path) for path in paths]


def _within(path: str, outer: str) -> bool:
    return path == outer or path.startswith(outer + ".")
