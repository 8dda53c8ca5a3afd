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
        self.is_everything = self._only is None and not self._skip

    def touches(self, path: str) -> bool:
        """Whether anything at or below `path` is selected."""
        if self.is_everything:
            return True
        self._unused -= {name for name in self._unused if _within(path, name)}
        if any(_within(path, name) for name in self._skip):
            return False
        return self._only is None or any(_within(path, name) or _within(name, path) for name in self._only)

    def names(self, path: str) -> bool:
        """Whether `only` asks for it, or for something in it."""
        return self._only is not None and self.touches(path)

    def require_all_used(self) -> None:
        """A misspelt name would otherwise restore too much or nothing, in silence."""
        wanted = self._unused.intersection(self._only or ())
        # What lies in a part that was not visited at all cannot be told from a misspelling.
        skipped = {name for name in self._unused - wanted if self.touches(name.partition(".")[0])}
        if unknown := sorted(wanted | skipped):
            raise UsageError(f"neither the state nor the checkpoint has {', '.join(map(repr, unknown))}")


def _listed(paths: str | Iterable[str]) -> list[str]:
    return [paths] if isinstance(paths, str) else [str(path) for path in paths]


def _within(path: str, outer: str) -> bool:
    return path == outer or path.startswith(outer + ".")
