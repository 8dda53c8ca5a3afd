"""Errors as plain data, so that one rank can raise another's."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from tierctl import errors
from tierctl.errors import Corrupt, Error, RankFailed, TierError
from tierctl.tiers.layout import spell_numbers

Failure = list[str]
"""The name of a class in `tierctl.errors`, and the message."""


def as_failure(error: BaseException) -> Failure:
    if not isinstance(error, Error):
        return [RankFailed.__name__, f"{type(error).__name__}: {error}".removesuffix(": ")]
    kind = next(kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
    return [kind.__name__, str(error)]


def as_error(failure: Failure) -> Error:
    kind: type[Error] = vars(errors).get(failure[0], Error)
    return kind(failure[1])


def name_ranks(ranks: Iterable[int]) -> str:
    numbers = sorted(ranks)
    return f"rank{'s' * (len(numbers) > 1)} {spell_numbers(numbers)}"


def merged(failures: Mapping[int, Failure]) -> Failure:
    """Of the kind that another tier or an older checkpoint would not mend, if there is one."""
    ranks_by_text = defaultdict(list)
    for rank, (_, text) in failures.items():
        ranks_by_text[text].append(rank)
    causes = [f"{name_ranks(ranks)}: {text}" for text, ranks in ranks_by_text.items()]
    more = [f"and {len(causes) - 3} more causes"] if len(causes) > 3 else []
    worst = min(failures.values(), key=lambda failure: isinstance(as_error(failure), TierError | Corrupt))
    return [worst[0], "; ".join([*causes[:3], *more])]


def disagreement(calls: Mapping[int, str]) -> Failure:
    ranks_by_call = defaultdict(list)
    for rank, call in calls.items():
        ranks_by_call[call].append(rank)
    sides = [f"{name_ranks(ranks)} came for {call}" for call, ranks in ranks_by_call.items()]
    advice = "every rank must call save, restore, wait and close alike"
    return [RankFailed.__name__, f"the ranks disagree: {', but '.join(sides[:3])}; {advice}"]
