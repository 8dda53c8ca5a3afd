"""Finds arguments of `restore` that would resolve the differences between a checkpoint and a state."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from tierctl.engine.state.flatten.selection import with_ancestors
from tierctl.engine.state.restore.changes import bare_path
from tierctl.engine.state.restore.differences import (
    MISSING,
    OTHER,
    REPLACED,
    RESIZED,
    SHAPE,
    SPARE,
    UNEXPECTED,
    Difference,
)
from tierctl.engine.state.restore.renaming import Renaming
from tierctl.engine.state.restore.verdict import Verdict


class Suggestion(NamedTuple):
    """What to add to the arguments of the restore that failed."""

    rename: dict[str, str]
    resize: list[str]
    strict: bool
    skip: list[str]


def suggest(verdict: Verdict, applied: Renaming) -> Suggestion:
    """Returns the arguments that restore the most. `applied` has the renames that were applied."""
    free = [d for d in verdict.ranks_of if not d.adapter]
    weights = [d for d in free if not d.parameter]
    missing = [d for d in weights if d.kind == MISSING]
    pairs = _pairs([d for d in weights if d.kind in (UNEXPECTED, SPARE)], missing)
    resize = sorted({bare_path(d.path) for d in free if d.kind == SHAPE})
    renamed = {*pairs, *pairs.values()}
    resolved = {*renamed, *resize}

    helped = {d.model for d in missing if bare_path(d.path) in resolved}
    unloaded = verdict.unloaded(d for d in missing if d.model not in helped)
    if helped:  # Once a model is loaded, one under a new key is no obstacle.
        unloaded = [model for model in unloaded if any(d.holder for d in missing if d.model == model)]
    skip = {*unloaded, *(_to_skip(d) for d in verdict.blocking if d.kind == OTHER or d.adapter)} - {""}

    kept = (path for path in verdict.taken if skip.isdisjoint(with_ancestors(path)))
    loaded = {outer for path in kept for outer in with_ancestors(path)} | helped
    skip |= {d.model for d in missing if d.model and d.holder} - loaded  # The rest of these is skipped.

    def remains(difference: Difference) -> bool:
        cause = with_ancestors(difference.parameter or bare_path(difference.path))
        # Of an optimizer's differences, resize resolves a state of another shape, but no gained parameter.
        resolving = resolved if difference.problem else renamed
        return resolving.isdisjoint(cause) and skip.isdisjoint(with_ancestors(_to_skip(difference)))

    is_strict = not any(remains(d) for d in free if d.kind in (MISSING, UNEXPECTED, REPLACED))
    rename = {applied.inverse.present(old): new for old, new in _as_prefixes(pairs, verdict).items()}
    return Suggestion(rename, resize, is_strict and verdict.changes.strict, _shortest(skip, verdict))


def skipping_all(verdict: Verdict) -> list[str] | None:
    """Returns the paths to skip so that no difference is left, or None. Only a strict restore needs that."""
    paths = {_to_skip(d) for d in verdict.blocking}
    if not verdict.changes.strict or "" in paths or any(d.kind == REPLACED for d in verdict.blocking):
        return None
    return _shortest(paths, verdict)


def _to_skip(difference: Difference) -> str:
    return bare_path(difference.holder if difference.parameter else difference.path)


def _pairs(saved: list[Difference], live: list[Difference]) -> dict[str, str]:
    """Pairs the leftovers of the same form. Those whose paths have the longest common ending go first."""
    olds, news = ({bare_path(d.path): d.form for d in side if d.form} for side in (saved, live))
    pairs: dict[str, str] = {}
    for length in range(max((path.count(".") + 1 for path in olds), default=0), -1, -1):
        candidates: dict[object, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        for side, forms in enumerate((olds, news)):
            for path, form in forms.items():
                ending = tuple(path.split(".")[-length:]) if length else ()
                candidates[form, ending][side].append(path)
        for old_paths, new_paths in candidates.values():
            if len(old_paths) == len(new_paths) and (length or len(old_paths) == 1):
                for old, new in zip(old_paths, new_paths, strict=True):
                    pairs[old] = new
                    del olds[old], news[new]
    return pairs


def _as_prefixes(pairs: dict[str, str], verdict: Verdict) -> dict[str, str]:
    """Replaces the pairs below a saved path with one entry, if that would move nothing else."""
    leftovers = verdict.of_kind(UNEXPECTED, SPARE)
    holders = {bare_path(d.path): bare_path(d.holder) for d in leftovers}
    sizes = Counter(outer for path in {*verdict.taken, *holders} for outer in with_ancestors(path))
    options = {old: list(_without_common_ending(old, new, holders[old])) for old, new in pairs.items()}
    votes = Counter(option for each in options.values() for option in each)
    chosen = ([each[0], *(o for o in each if votes[o] == sizes[o[0]])][-1] for each in options.values())
    return dict(sorted(chosen))


def _without_common_ending(old: str, new: str, holder: str) -> Iterator[tuple[str, str]]:
    """Yields the pair, and then the pair without more and more of the words with which both paths end."""
    yield old, new
    while old != holder and "." in old and "." in new and old.rpartition(".")[2] == new.rpartition(".")[2]:
        old, new = old.rpartition(".")[0], new.rpartition(".")[0]
        yield old, new


def _shortest(paths: Collection[str], verdict: Verdict) -> list[str]:
    """Replaces several of a holder's paths with their common prefix, if nothing else is below that."""
    others: Iterable[str] = (verdict.taken | {*verdict.paths(RESIZED, SPARE)}) - {*paths}
    needed = {outer for path in others for outer in with_ancestors(path)}
    holders = {bare_path(d.path): d.holder for d in verdict.ranks_of if d.holder and not d.parameter}
    counts = Counter(outer for path in paths for outer in with_ancestors(path))

    def shortened(path: str) -> str:
        depth = len(holders.get(path, path))
        free = (o for o in with_ancestors(path) if len(o) > depth and o not in needed and counts[o] > 1)
        return next((outer for outer in with_ancestors(path)[:-1] if outer in paths), None) or next(
            free, path
        )

    return sorted(set(map(shortened, paths)))
