"""Words the `Mismatch` that lists all the differences, with the arguments that would resolve them."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from tierctl.engine.distributed.errors import name_ranks
from tierctl.engine.state.restore.changes import bare_path
from tierctl.engine.state.restore.differences import (
    MISSING,
    OTHER,
    REPLACED,
    SHAPE,
    SPARE,
    UNEXPECTED,
    Difference,
    closed_adapter_note,
)
from tierctl.engine.state.restore.mismatches import first_few
from tierctl.engine.state.restore.renaming import Renaming
from tierctl.engine.state.restore.suggestions import Suggestion, skipping_all, suggest
from tierctl.engine.state.restore.verdict import Verdict

_MAX_PATHS = 20
"""How many paths a message lists in one sentence."""
_MAX_SENTENCES = 20
_MAX_ARGUMENTS = 2000
"""The length above which a message refers to the error's `suggestion`, and does not spell it out."""


def explain(verdict: Verdict, applied: Renaming, skipped: list[str]) -> dict[str, Any]:
    """Returns the arguments of a `Mismatch`, as JSON. `skipped` is the `skip` of the restore that failed."""
    suggestion, changes = suggest(verdict, applied), verdict.changes
    arguments: dict[str, Any] = {} if suggestion.strict else {"strict": False}
    arguments |= {
        "rename": {**changes.rename, **suggestion.rename},
        "resize": [*changes.resize, *suggestion.resize],
    }
    arguments |= {"skip": [*suggestion.skip, *skipped]}
    arguments = {name: value for name, value in arguments.items() if value not in ({}, [])}

    problems = list(dict.fromkeys(_problems(verdict)))
    if len(problems) > _MAX_SENTENCES:
        rest = len(problems) - _MAX_SENTENCES
        problems[_MAX_SENTENCES:] = [f"and {rest} more differences, which the error's attributes list"]
    advice = "; ".join(_advice(verdict, suggestion, arguments, skipped))
    if len(problems) <= 2:
        message = "; ".join(filter(None, [*problems, advice]))
    else:
        message = "\n  ".join(filter(None, ["the checkpoint does not fit the state:", *problems, advice]))
    mismatched = {bare_path(d.path): d.problem for d in verdict.of_kind(SHAPE, OTHER) if d.path}
    return {
        "message": message,
        "missing": verdict.paths(MISSING),
        "unexpected": verdict.paths(UNEXPECTED, REPLACED),
        "mismatched": dict(sorted(mismatched.items())),
        "suggestion": arguments,
    }


def _problems(verdict: Verdict) -> Iterator[str]:
    """Yields a sentence for each difference, or for several of one kind."""
    shown = [d for d in verdict.blocking if not verdict.follows_parameter(d)]
    unloaded = verdict.unloaded(verdict.of_kind(MISSING))
    if unloaded and not verdict.changes.strict:
        yield f"none of the weights of {_listed(unloaded)} would be loaded"
        shown += [d for d in verdict.of_kind(MISSING, UNEXPECTED) if not d.parameter]
    grouped: dict[tuple[str, str], list[Difference]] = defaultdict(list)
    for difference in (d for d in shown if not d.problem):
        is_in_module = difference.kind == UNEXPECTED and not difference.tensor
        names_holder = difference.parameter or (is_in_module and verdict.rank_count == 1)
        kind = OTHER if difference.parameter else difference.kind
        grouped[kind, difference.holder if names_holder else ""].append(difference)
    for (kind, holder), differences in grouped.items():
        paths = _listed([d.path for d in differences])
        if kind == MISSING:
            yield f"the checkpoint has no {paths}"
        elif kind == UNEXPECTED:
            yield f"the checkpoint has {paths}, which {holder or 'every rank'} lacks"
        elif kind == REPLACED:
            yield f"the checkpoint has {paths}, which rename replaces"
        else:
            sizes = (
                f", and {differences[0].sizes}" if differences[0].sizes and verdict.rank_count == 1 else ""
            )
            details = _gains_and_losses(differences) + sizes
            yield f"{holder} has other parameters than in the checkpoint: {details}"
    if unloaded and (keys := [d.path for d in verdict.of_kind(SPARE) if not d.holder]):
        yield f"the state lacks the checkpoint's {_listed(keys)}"
    for difference in (d for d in shown if d.problem):
        ranks = verdict.ranks_of[difference]
        yield (
            difference.problem
            if len(ranks) == verdict.rank_count
            else f"{name_ranks(ranks)}: {difference.problem}"
        )


def _gains_and_losses(differences: list[Difference]) -> str:
    sides = {"it has gained": MISSING, "it has lost": UNEXPECTED}
    names = {words: [d.parameter for d in differences if d.kind == kind] for words, kind in sides.items()}
    return ", and ".join(f"{words} {_listed(each)}" for words, each in names.items() if each)


def _advice(
    verdict: Verdict, new: Suggestion, arguments: dict[str, Any], skipped: list[str]
) -> Iterator[str]:
    changes = verdict.changes
    if changes.are_given:
        yield from map(closed_adapter_note, sorted({d.adapter for d in verdict.blocking} - {""}))

    def skip_of(paths: list[str]) -> str:
        return f"skip={paths!r}" + (f" + {skipped!r}" if skipped else "")

    is_new = {"rename": new.rename, "resize": new.resize, "strict": changes.strict and not new.strict}
    words = [f"{name}={arguments[name]!r}" for name in is_new if is_new[name]]
    if text := ", ".join([*words, *([skip_of(new.skip)] if new.skip else [])]):
        text = text if len(text) <= _MAX_ARGUMENTS else "**error.suggestion"
        yield f"to restore {'what fits' if words else 'the rest'}, pass {text}"
    if changes.has_source and not changes.is_for_source:
        if new.skip:
            yield "this is the run's own checkpoint, to which skip applies only without source="
    elif words and (paths := skipping_all(verdict)) and len(paths) <= _MAX_PATHS:
        yield f"or, to leave these as they are, pass {skip_of(paths)}"


def _listed(paths: list[str]) -> str:
    return first_few(sorted(set(paths)), _MAX_PATHS)
