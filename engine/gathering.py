"""Makes one copy on a shared tier out of parts that lie on many nodes.

The leader's "call" lease asks for the parts, each node writes its own, and whoever holds the write
lease and finds every file there seals the copy. Files are whole or absent, so being there is enough.
"""

import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import partial

from tierctl.engine.reader import Reader
from tierctl.engine.transfer import Pace, Sender
from tierctl.errors import Error, Frozen, Missing, Refused, TierError, Unreachable
from tierctl.tiers import document, layout
from tierctl.tiers.copies import CopyFiles
from tierctl.tiers.layout import Generation
from tierctl.tiers.leases import new_token
from tierctl.tiers.manifest import Manifest, Record
from tierctl.tiers.threads import pipeline
from tierctl.tiers.tier import Tier

_LONGEST_PAUSE = 2.0
_FAILED = ".failed"


class _Present:
    """Asks for each file by name, since a listing would grow with the number of nodes."""

    def __init__(self, tier: Tier, checkpoint: str) -> None:
        self._tier = tier
        self._checkpoint = checkpoint

    def __contains__(self, name: object) -> bool:
        tier = self._tier
        try:
            path = f"{tier.run}/{self._checkpoint}/{name}"
            tier.watchdog.call(partial(tier.driver.read, path, 0, memoryview(bytearray(1))))
        except Missing:
            return False
        except Frozen:
            pass
        return True


def deliver(reader: Reader, to: Tier, parts: Iterable[int], pace: Pace) -> None:
    """Write those of these parts' files that are not there yet."""
    id = reader.checkpoint.id
    sender = Sender(reader, CopyFiles.new(to, id), pace, _Present(to, id))
    for part in parts:
        sender.send(part)


def shares_on(tiers: Iterable[Tier], checkpoint: str) -> dict[Tier, Manifest]:
    shares = {}
    for tier in tiers:
        with suppress(Error):
            shares[tier] = tier.manifest(checkpoint)
    return shares


def parts_to_send(shares: Iterable[Manifest], running: Generation | None) -> list[int]:
    """Of a job that has ended, this node may have the only replica of a lost node's parts."""
    return sorted(
        {p for c in shares for p in (c.held or () if c.position.generation == running else c.parts_here)}
    )


def note_name(checkpoint: str, call: str, part: int, sign: int | None) -> str:
    """By which a node tells the leader that it is getting on; or, without a `sign`, why it has failed."""
    return f"{checkpoint}/{layout.NOTES}/{call}-{part}{_FAILED if sign is None else f'-{sign}'}"


def gather(
    reader: Reader, to: Tier, parts: Iterable[int], pace: Pace, alive: Callable[[int], None]
) -> Manifest:
    """The leader's side. `alive` hears at each look how many files have come or changed."""
    checkpoint, call = reader.checkpoint, new_token()
    with to.writing(checkpoint.id):
        if to.has(checkpoint.id):
            return to.manifest(checkpoint.id)
        _discard_if_damaged(to, checkpoint.id)
        with to.leased(checkpoint.id, "call", call):
            deliver(reader, to, parts, pace)
            return _await_parts(checkpoint, to, call, alive)


def contribute(reader: Reader, to: Tier, parts: Collection[int], pace: Pace) -> Manifest:
    """For a command on each node, with no leader: the last to finish seals, and the others raise."""
    checkpoint = reader.checkpoint
    with to.writing(checkpoint.id, alone=False):
        if to.has(checkpoint.id):
            return to.manifest(checkpoint.id)
        _discard_if_damaged(to, checkpoint.id)
        deliver(reader, to, parts, pace)
        found = set(to.files(checkpoint.id))
        if copy := seal_if_complete(checkpoint, to, found):
            return copy
    raise Refused(
        f'this node\'s parts of step {checkpoint.step} are on tier "{to.name}", but '
        f"{_name_lacking(checkpoint, found)}; run the same command on the job's other nodes"
    )


def seal_if_complete(checkpoint: Manifest, to: Tier, found: set[str]) -> Manifest | None:
    """`found` are the files in the copy's folder, listed under a write lease that is still held."""
    files, parts = CopyFiles.new(to, checkpoint.id), range(len(checkpoint.parts))
    if any(layout.record_name(part) not in found for part in parts):
        return None

    def inspect(part: int) -> tuple[list[str], int]:
        """The names that the part needs, and what compression has saved of it."""
        if checkpoint.kind == "state" and not files.compression:
            return [layout.tensors_name(part)], 0
        name = f"{checkpoint.id}/{layout.record_name(part)}"
        record = document.parse(Record, to.read(name, checkpoint.parts[part].size), to.describe(name))
        names = [name for file in record.files for name in files.names(file.name, file.size)]
        return names, sum(f.size - files.footprint(f) for f in record.files) if found >= {*names} else 0

    in_parallel = partial(pipeline, width=to.driver.parallelism) if files.compression else map
    inspected = list(in_parallel(inspect, parts))
    needed = {*map(layout.record_name, parts), *(name for names, _ in inspected for name in names)}
    if not found >= needed:
        return None
    to.delete_files(checkpoint.id, sorted(found - needed - {layout.MANIFEST}))
    if any(name.startswith(f"{layout.NOTES}/") for name in found):
        with suppress(TierError):  # A node may be writing one more, and then takes that back itself.
            to.tidy(f"{checkpoint.id}/{layout.NOTES}")
    copy = files.manifest(checkpoint, sum(saved for _, saved in inspected))
    to.seal(copy)
    return copy


def _discard_if_damaged(to: Tier, checkpoint: str) -> None:
    """What is left of a bad copy must not be taken for parts that have been delivered."""
    if to.lasting(checkpoint, "damage"):
        to.erase(checkpoint)
        to.lift(checkpoint, "damage")


def _await_parts(checkpoint: Manifest, to: Tier, call: str, alive: Callable[[int], None]) -> Manifest:
    seen, changed_at, pause = set[str](), time.monotonic(), 0.01
    while True:
        began, found = time.monotonic(), set(to.files(checkpoint.id))
        if copy := seal_if_complete(checkpoint, to, found):
            return copy
        for name in (n for n in found if n.startswith(f"{layout.NOTES}/{call}-") and n.endswith(_FAILED)):
            with suppress(Missing):
                raise Unreachable(to.read(f"{checkpoint.id}/{name}").decode(errors="replace"))
        alive(len(news := found - seen))
        seen, changed_at = seen | news, time.monotonic() if news else changed_at
        if time.monotonic() - changed_at > to.driver.timeout:
            raise Unreachable(
                f'tier "{to.name}": {_name_lacking(checkpoint, found)}, and no node has written there for '
                f"{to.driver.timeout:g} s"
            )
        pause = min(1.3 * pause, _LONGEST_PAUSE, to.driver.timeout / 4)
        time.sleep(max(pause, 2 * (time.monotonic() - began)))


def _name_lacking(checkpoint: Manifest, found: set[str]) -> str:
    lacking = [part for part in range(len(checkpoint.parts)) if layout.record_name(part) not in found]
    return (
        f"the parts of rank {layout.spell_numbers(lacking)} are lacking" if lacking else "files are lacking"
    )
