"""Builds the errors for a live state that does not fit its checkpoint."""

from collections.abc import Iterator
from contextlib import contextmanager

from tierctl.errors import Mismatch


def first_few(paths: list[str], count: int = 5) -> str:
    """Lists up to `count` paths for a message, and says how many more there are."""
    return ", ".join(paths[:count]) + (f" and {len(paths) - count} more" if len(paths) > count else "")


def skippable(problem: str, *paths: str) -> Mismatch:
    """Returns a `Mismatch` that also tells the user how to skip `paths`."""
    names = ", ".join(map(repr, paths[:5])) + (", ..." if len(paths) > 5 else "")
    message = f"{problem}; to restore the rest, pass skip=[{names}]"
    return Mismatch(message, mismatched=dict.fromkeys(paths, problem), suggestion={"skip": list(paths)})


def require_none_absent(paths: list[str]) -> None:
    """Raises unless `paths` is empty. It lists what the live state has and the checkpoint lacks."""
    if paths:
        raise skippable(f"the checkpoint has no {first_few(paths)}", *paths)


@contextmanager
def as_mismatch(what: str) -> Iterator[None]:
    """Reports a failure of the user's code as `Mismatch`, so that it is not mistaken for corrupt data."""
    try:
        yield
    except Mismatch:
        raise
    except Exception as error:
        raise Mismatch(f"{what}: {type(error).__name__}: {error}") from error
