"""Decides which entries of `rename` a checkpoint still needs.

After a swap, the old and the new checkpoints have the same names and shapes. A manifest therefore lists the
digests of the renames that its state has been through.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Collection

from tierctl.engine.state.flatten.selection import with_ancestors
from tierctl.engine.state.restore.changes import Changes, Rename
from tierctl.engine.state.restore.mismatches import first_few
from tierctl.errors import UsageError
from tierctl.tiers.util.log import log


def digests_to_record(changes: Changes) -> dict[str, Rename]:
    """Returns, by digest, the renames that later checkpoints of the restored state must list.

    Those are the groups of entries that reuse an old name, which keep their digests when the user adds other
    entries, and the whole argument, which lets each rank of a resume plan from its own part alone.
    """
    if not changes.rename:
        return {}
    reusing = [group for group in linked_groups(changes.rename) if _reuses_a_name(group, changes)]
    return {_digest_of(rename): rename for rename in (changes.rename, *reusing)}


def may_be_pending(changes: Changes, recorded: Collection[str]) -> bool:
    """Whether a checkpoint whose manifest lists the `recorded` digests may need any entry."""
    return bool(changes.rename) and _digest_of(changes.rename) not in recorded


def pending_renames(
    changes: Changes, recorded: Collection[str], is_saved: Callable[[str], bool], *, warns: bool
) -> dict[str, str]:
    """Returns the entries to apply. Raises `UsageError` for one whose saved path seems to be misspelt."""
    pending, doubtful, done = dict[str, str](), dict[str, str](), set(recorded)
    for group in linked_groups(changes.rename):
        has_present_names = all(map(is_saved, group.values()))
        if has_present_names and _digest_of(group) in done and _reuses_a_name(group, changes):
            continue
        absent = [old for old in group if not is_saved(old)]
        if len(absent) == len(group):
            doubtful |= {old: new for old, new in group.items() if not is_saved(new)}
        elif absent:
            raise _misspelt(absent)
        elif (
            changes.is_for_source
            or is_swap(group)
            or not (has_present_names and changes.in_state >= {*group})
        ):
            pending |= group
        elif warns and any(old != new for old, new in group.items()):
            log.warning("rename does not apply to %s: the checkpoint fits the state", first_few([*group]))
    filled = set(pending.values())  # Several old names may be given for one path, for checkpoints of any age.
    if misspelt := [old for old, new in doubtful.items() if new not in filled]:
        raise _misspelt(misspelt)
    return pending


def linked_groups(rename: Rename) -> list[dict[str, str]]:
    """Splits the entries into swaps, chains and single entries.

    Two entries are linked if the present path of one contains the saved path of the other, or is inside it.
    """
    below = defaultdict(list)
    for old in rename:
        for outer in with_ancestors(old):
            below[outer].append(old)
    groups = {old: {old: new} for old, new in rename.items()}
    for old, new in rename.items():
        for other in (*below.get(new, ()), *(outer for outer in with_ancestors(new) if outer in rename)):
            if groups[other] is not groups[old]:
                smaller, larger = sorted((groups[other], groups[old]), key=len)
                larger |= smaller
                groups |= dict.fromkeys(smaller, larger)
    return list({id(group): group for group in groups.values()}.values())


def is_swap(group: Rename) -> bool:
    return {*group} == {*group.values()} and any(old != new for old, new in group.items())


def _reuses_a_name(group: Rename, changes: Changes) -> bool:
    return not changes.in_state.isdisjoint(group)


def _digest_of(rename: Rename) -> str:
    return hashlib.sha256(json.dumps(sorted(rename.items())).encode()).hexdigest()[:16]


def _misspelt(paths: list[str]) -> UsageError:
    names = first_few(list(map(repr, paths)))
    return UsageError(f"the checkpoint has no {names} to rename; rename maps saved paths to present ones")
