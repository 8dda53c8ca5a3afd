"""Converts errors to JSON and back, so that one rank can raise the error of another."""

from collections.abc import Iterable, Mapping

from tierctl import errors
from tierctl.errors import Corrupt, Error, RankFailed, TierError
from tierctl.tiers.layout import format_ranges

Failure = list[str]
"""An error as JSON: the name of a class in `tierctl.errors`, and the message."""

_MAX_CAUSES_NAMED = 3


def as_failure(error: BaseException) -> Failure:
    """Converts an error to JSON. An error that is not one of tierctl's becomes RankFailed."""
    if not isinstance(error, Error):
        return [RankFailed.__name__, f"{type(error).__name__}: {error}".removesuffix(": ")]
    kind = next(kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
    return [kind.__name__, str(error)]


def as_error(failure: Failure) -> Error:
    kind: type[Error] = vars(errors).get(failure[0], Error)
    return kind(failure[1])


def name_ranks(ranks: Iterable[int]) -> str:
    """Returns text such as "rank 3" or "ranks 0-7"."""
    numbers = sorted(ranks)
    return f"rank{'s' * (len(numbers) > 1)} {format_ranges(numbers)}"


def group_ranks(texts: Iterable[tuple[int, str]]) -> dict[str, list[int]]:
    """Groups (rank, text) pairs by their text, in order of first appearance."""
    groups: dict[str, list[int]] = {}
    for rank, text in texts:
        groups.setdefault(text, []).append(rank)
    return groups


def merge_failures(failures: Mapping[int, Failure]) -> Failure:
    """Combines the failures of several ranks into one that names each cause with its ranks.

    The result takes the error class of one failure. It prefers a class other than TierError and Corrupt,
    because callers answer those two by trying another tier or an older checkpoint.
    """
    groups = group_ranks((rank, text) for rank, (_, text) in failures.items())
    causes = [f"{name_ranks(ranks)}: {text}" for text, ranks in groups.items()]
    if len(causes) > _MAX_CAUSES_NAMED:
        causes[_MAX_CAUSES_NAMED:] = [f"and {len(causes) - _MAX_CAUSES_NAMED} more causes"]
    worst = min(failures.values(), key=lambda failure: isinstance(as_error(failure), TierError | Corrupt))
    return [worst[0], "; ".join(causes)]


def call_mismatch(calls: Iterable[str]) -> Failure:
    """The failure for ranks that entered one collective from different calls, given each rank's call."""
    sides = [f"{name_ranks(ranks)} reached {call}" for call, ranks in group_ranks(enumerate(calls)).items()]
    advice = "every rank must call save, restore, wait and close in the same order, for the same steps"
    return [RankFailed.__name__, f"the ranks disagree: {', but '.join(sides[:_MAX_CAUSES_NAMED])}; {advice}"]
