"""Makes one copy on a shared tier out of parts that are stored on many nodes.

The leader asks for the parts by taking a "call" lease. Each node then writes its own parts, or checks
those that are there already. A process that holds the write lease and finds every file intact seals the copy.
"""

import time
from collections.abc import Iterable
from contextlib import suppress

from tierctl.engine.storage.joint_writer import JointWriter
from tierctl.engine.storage.reader import Reader
from tierctl.engine.storage.transfer import Progress, RateLimiter
from tierctl.errors import Error, Missing, Refused, Unreachable
from tierctl.tiers import layout
from tierctl.tiers.format.leases import new_token
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.layout import Generation
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.backoff import Backoff
from tierctl.tiers.util.log import ignoring

FAILED = ".failed"
"""The suffix of the note in which a node tells the leader why it could not send its parts."""


def poll_delays(tier: Tier) -> Backoff:
    """The delays between polls of a tier: the leader's for parts, and the other nodes' for "call" leases."""
    return Backoff(0.01, min(2.0, tier.driver.timeout / 4), factor=1.3)


def read_shares(tiers: Iterable[Tier], checkpoint: str) -> dict[Tier, Manifest]:
    """Reads a checkpoint's manifest from each of the per-node tiers among these that has it."""
    shares = {}
    for tier in tiers:
        if tier.driver.per_node:
            with ignoring(Error, doing=f"looking for a share of {checkpoint}"), suppress(Missing):
                shares[tier] = tier.manifest(checkpoint)
    return shares


def parts_to_send(shares: Iterable[Manifest], running: Generation | None) -> list[int]:
    """The parts that this node uploads. For a checkpoint of the `running` generation, only its own.

    For an earlier job's checkpoint, the node also sends its replicas, which may be all that is left of a
    lost node.
    """
    sent = (share.held if share.position.generation == running else share.parts_here for share in shares)
    return sorted({part for parts in sent for part in parts or ()})


def gather(
    reader: Reader, to: Tier, parts: Iterable[int], limiter: RateLimiter, progress: Progress
) -> Manifest:
    """The leader's side: asks for all parts, writes its own, and seals the copy once the others are there.

    After each poll, `progress` gets the number of new files.
    """
    checkpoint, call = reader.checkpoint, new_token()
    with JointWriter.of(to, checkpoint) as writer:
        if sealed := writer.resume():
            return sealed
        if writer.is_suspect:
            writer.delete_bad_files(checkpoint, limiter)
        with to.leased(checkpoint.id, "call", call):
            for part in parts:
                writer.write_part(part, reader, limiter)
            return _seal_when_complete(writer, checkpoint, call, limiter, progress)


def contribute(reader: Reader, to: Tier, parts: Iterable[int], limiter: RateLimiter) -> Manifest:
    """Writes this node's parts without a leader, for a command that is run on each node.

    The last node to finish seals the copy, and the others raise Refused.
    """
    checkpoint = reader.checkpoint
    with JointWriter.of(to, checkpoint, exclusive=False, read_back=True) as writer:
        if sealed := writer.resume():
            return sealed
        if writer.is_suspect:
            writer.delete_bad_files(checkpoint, limiter)
        for part in parts:
            writer.write_part(part, reader, limiter)
        writer.note_good_files()
        found = writer.files.listing()
        if copy := writer.seal_if_complete(checkpoint, found, limiter):
            return copy
        if to.has(checkpoint.id):  # Another node was faster.
            writer.delete_notes(found)
            return to.manifest(checkpoint.id)
    raise Refused(
        f'this node\'s parts of step {checkpoint.step} are on tier "{to.name}", but '
        f"{_describe_lacking(writer, checkpoint, found)}; run the same command on the job's other nodes"
    )


def _seal_when_complete(
    writer: JointWriter, checkpoint: Manifest, call: str, limiter: RateLimiter, progress: Progress
) -> Manifest:
    """Polls the copy's folder. Raises if a node reports a failure, or none writes for the tier's timeout."""
    to, changed_at = writer.files.tier, time.monotonic()
    seen: set[str] = set()
    delays = poll_delays(to).delays()
    while True:
        began = time.monotonic()
        found = writer.files.listing()
        listed = time.monotonic()
        if copy := writer.seal_if_complete(checkpoint, found, limiter):
            return copy
        for name in (n for n in found if n.startswith(f"{layout.NOTES}/{call}-") and n.endswith(FAILED)):
            with suppress(Missing):
                why = to.read(f"{checkpoint.id}/{name}").decode(errors="replace")
                raise Unreachable(f'{why}; if another node has a replica, "tierctl promote" there sends it')
        progress(len(new := found - seen))
        if new:
            seen, changed_at = seen | new, time.monotonic()
        elif listed - changed_at > to.driver.timeout:
            raise Unreachable(
                f'tier "{to.name}": {_describe_lacking(writer, checkpoint, found)}, and no node has written '
                f"there for {to.driver.timeout:g} s"
            )
        time.sleep(max(next(delays), 2 * (listed - began)))


def _describe_lacking(writer: JointWriter, checkpoint: Manifest, found: set[str]) -> str:
    if lacking := writer.missing_parts(checkpoint, found):
        return f"the parts of rank {layout.format_ranges(lacking)} are missing"
    return "files are missing or damaged"
