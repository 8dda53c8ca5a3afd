"""Makes one copy on a shared tier out of parts that lie on many nodes.

The leader's "call" lease asks for the parts, and each node writes its own or checks those that are there
already. Whoever holds the write lease and finds every file good seals the copy.
"""

import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress

from tierctl.engine.storage.copy_writer import CopyWriter
from tierctl.engine.storage.reader import Reader
from tierctl.engine.storage.transfer import RateLimiter
from tierctl.errors import Error, Missing, Refused, Unreachable
from tierctl.tiers import layout
from tierctl.tiers.format.leases import new_token
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.layout import Generation
from tierctl.tiers.tier import Tier

_LONGEST_PAUSE = 2.0
_FAILED = ".failed"


def deliver(reader: Reader, to: Tier, parts: Iterable[int], limiter: RateLimiter) -> str | None:
    """Write these parts for the leader. If some were there already, returns a note that vouches for them."""
    writer = CopyWriter.join(to, reader.checkpoint.id)
    for part in parts:
        writer.write_part(part, reader, limiter)
    return writer.vouch() if writer.met_existing else None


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
    reader: Reader, to: Tier, parts: Iterable[int], limiter: RateLimiter, alive: Callable[[int], None]
) -> Manifest:
    """The leader's side. `alive` hears at each look how many files have come or changed."""
    checkpoint, call = reader.checkpoint, new_token()
    with CopyWriter(to, checkpoint.id) as writer:
        if sealed := writer.resume():
            return sealed
        if writer.is_suspect:
            writer.delete_bad_files(checkpoint, limiter)
        with to.leased(checkpoint.id, "call", call):
            for part in parts:
                writer.write_part(part, reader, limiter)
            return _await_parts(writer, checkpoint, call, limiter, alive)


def contribute(reader: Reader, to: Tier, parts: Collection[int], limiter: RateLimiter) -> Manifest:
    """For a command on each node, with no leader: the last to finish seals, and the others raise."""
    checkpoint = reader.checkpoint
    with CopyWriter(to, checkpoint.id, exclusive=False, read_back=True) as writer:
        if sealed := writer.resume():
            return sealed
        if writer.is_suspect:
            writer.delete_bad_files(checkpoint, limiter)
        for part in parts:
            writer.write_part(part, reader, limiter)
        writer.vouch()
        found = set(to.files(checkpoint.id))
        if copy := writer.seal_if_complete(checkpoint, found, limiter):
            return copy
        if to.has(checkpoint.id):  # Another node was faster.
            writer.delete_notes(found)
            return to.manifest(checkpoint.id)
    raise Refused(
        f'this node\'s parts of step {checkpoint.step} are on tier "{to.name}", but '
        f"{_name_lacking(writer, checkpoint, found)}; run the same command on the job's other nodes"
    )


def _await_parts(
    writer: CopyWriter, checkpoint: Manifest, call: str, limiter: RateLimiter, alive: Callable[[int], None]
) -> Manifest:
    to, seen, changed_at, pause = writer.files.tier, set[str](), time.monotonic(), 0.01
    while True:
        began, found = time.monotonic(), set(to.files(checkpoint.id))
        listed = time.monotonic()
        if copy := writer.seal_if_complete(checkpoint, found, limiter):
            return copy
        for name in (n for n in found if n.startswith(f"{layout.NOTES}/{call}-") and n.endswith(_FAILED)):
            with suppress(Missing):
                why = to.read(f"{checkpoint.id}/{name}").decode(errors="replace")
                raise Unreachable(f'{why}; if another node has a replica, "tierctl promote" there sends it')
        alive(len(news := found - seen))
        seen, changed_at = seen | news, time.monotonic() if news else changed_at
        if listed - changed_at > to.driver.timeout:
            raise Unreachable(
                f'tier "{to.name}": {_name_lacking(writer, checkpoint, found)}, and no node has written '
                f"there for {to.driver.timeout:g} s"
            )
        pause = min(1.3 * pause, _LONGEST_PAUSE, to.driver.timeout / 4)
        time.sleep(max(pause, 2 * (listed - began)))


def _name_lacking(writer: CopyWriter, checkpoint: Manifest, found: set[str]) -> str:
    if lacking := writer.lacking(checkpoint, found):
        return f"the parts of rank {layout.spell_numbers(lacking)} are lacking"
    return "files are lacking or damaged"
