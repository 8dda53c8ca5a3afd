"""The followers' side of `gather`: uploads a node's parts to a shared tier when the leader asks."""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from tierctl.engine.mover.executor import NodeRole
from tierctl.engine.mover.gather import FAILED, parts_to_send, poll_delays, read_shares
from tierctl.engine.storage.joint_writer import JointWriter
from tierctl.engine.storage.reader import Reader
from tierctl.engine.storage.run import Run
from tierctl.engine.storage.transfer import Progress, RateLimiter
from tierctl.errors import Missing, TierError
from tierctl.policies.planning.tasks import Postponed
from tierctl.tiers import layout
from tierctl.tiers.copy_files import Sections
from tierctl.tiers.format.leases import Lease, node_name
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.log import ignoring, log
from tierctl.tiers.util.threads import spawn


class PartUploader:
    """Polls one shared tier for the leader's "call" leases, and answers each by uploading this node's parts.

    It reports to the leader through notes, which are small files in the copy's folder. The number of its
    requests to the tier does not depend on the size of the job.
    """

    def __init__(
        self, run: Run, tier: Tier, role: NodeRole, on_change: Callable[[], None], progress: Progress
    ) -> None:
        """`on_change` is called when a copy on the tier may have been sealed or deleted."""
        self._run = run
        self._tier = tier
        self._role = role
        self._on_change = on_change
        self._progress = progress
        self._active_at = time.monotonic()
        """When it last saw a call, or was woken."""
        self._expected: set[str] = set()
        self._woken = threading.Event()
        self._calls: dict[str, Lease] = {}
        self._uploads: dict[str, Future[None]] = {}
        spawn(self._poll)

    @property
    def is_needed(self) -> bool:
        """Whether it is uploading, or expects a call and has not yet waited for the tier's timeout."""
        is_waiting = bool(self._expected) and time.monotonic() - self._active_at < self._tier.driver.timeout
        return is_waiting or not all(upload.done() for upload in list(self._uploads.values()))

    def expect(self, checkpoints: set[str]) -> None:
        """Names the checkpoints that the leader will probably ask for. The uploader then polls often."""
        is_new = bool(checkpoints - self._expected)
        self._expected = checkpoints
        if is_new:
            self.wake()

    def wake(self) -> None:
        self._active_at = time.monotonic()
        self._woken.set()

    def _poll(self) -> None:
        tier, delays = self._tier, poll_delays(self._tier).delays()
        is_used = self._run.policy.tier(tier.name).promote == "auto" or tier is self._run.home
        writers: set[str] = set()
        while True:
            polls_often = bool(self._expected or self._calls)
            if polls_often or is_used:
                with ignoring(TierError, doing="polling for the leader's calls"):
                    live = {lease.token: lease for lease in tier.leases() if lease.is_live(time.time())}
                    self._answer_new({token: call for token, call in live.items() if call.purpose == "call"})
                    if writers - live.keys():
                        self._on_change()
                    writers = {token for token, lease in live.items() if lease.purpose in ("write", "delete")}
            if self._woken.wait(next(delays) if polls_often else tier.driver.timeout / 4):
                self._woken.clear()
                delays = poll_delays(tier).delays()

    def _answer_new(self, calls: dict[str, Lease]) -> None:
        self._calls = calls
        self._uploads = {t: upload for t, upload in self._uploads.items() if t in calls or not upload.done()}
        for token, call in calls.items():
            self._active_at = time.monotonic()
            if token not in self._uploads:
                self._uploads[token] = spawn(partial(self._answer, call))
                self._uploads[token].add_done_callback(lambda _: self.wake())  # Another call may follow soon.

    def _answer(self, call: Lease) -> None:
        shares = read_shares(self._run.tiers.values(), call.checkpoint)
        generation = self._role.generation()
        parts = parts_to_send(shares.values(), generation)
        prefix = f"{call.checkpoint}/{layout.NOTES}/{call.token}-{min(parts, default=0)}"
        try:
            if parts:
                self._upload(call, shares, parts, prefix)
            elif layout.parse_id(call.checkpoint)[1].generation == generation:
                raise Missing("it no longer has that checkpoint")
        except Exception as error:
            who = f"the node {node_name()}" + (f" (rank {layout.format_ranges(parts)})" if parts else "")
            log.debug("%s", message := f"{who} could not send its parts: {error}")
            if not isinstance(error, Postponed):
                with ignoring(TierError, doing="reporting a failed upload to the leader"):
                    self._tier.write(prefix + FAILED, message.encode(errors="replace"))
                    self._delete_note(prefix + FAILED, call, time.monotonic() + self._tier.driver.timeout)

    def _upload(self, call: Lease, shares: dict[Tier, Manifest], parts: list[int], prefix: str) -> None:
        """Writes the parts. During a long upload, periodic notes show that this node is alive."""
        notes: list[str] = []
        noted_at = time.monotonic()

        def advance(size: int) -> None:
            nonlocal noted_at
            if call.token not in self._calls:
                raise Postponed("the call has ended")
            self._progress(size)
            if time.monotonic() - noted_at > self._tier.driver.timeout / 4:
                noted_at = time.monotonic()
                notes.append(f"{prefix}-{len(notes)}")
                self._tier.write(notes[-1], b"")
                if len(notes) > 1:
                    self._tier.delete(notes[-2])

        per_node = (tier for tier in self._run.tiers.values() if tier.driver.per_node)
        sources = sorted(per_node, key=lambda tier: tier.driver.in_memory)  # Training needs its memory back.
        limiter = RateLimiter(self._run.bandwidth(self._tier, *shares), advance)
        checkpoint = next(iter(shares.values())).as_saved()
        writer = JointWriter.join(self._tier, checkpoint.id, Sections.of(checkpoint))
        try:
            with Reader(checkpoint, sources, purpose="move") as reader:
                # The leader trusts files that were there before its call only if a note says so, and reads
                # them if it has none when it sees the records. So a note on a shared base comes first.
                for part in parts:
                    items = writer.items_of(part, reader)
                    writer.write(items[:-1] if checkpoint.version > 1 else items, reader, limiter)
                checked = writer.note_good_files() if writer.found_existing else None
                if checkpoint.version > 1:
                    writer.write(parts, reader, limiter)
            reader.warn_of_faults()
        finally:
            if notes:
                self._delete_note(notes[-1])
        if checked:
            self._delete_note(checked, call)

    def _delete_note(self, note: str, after: Lease | None = None, deadline: float = math.inf) -> None:
        """Deletes a note, once the call `after` has ended. The leader may have sealed without seeing it."""
        with ignoring(TierError, doing="deleting a note to the leader"):
            if after:
                self._tier.wait_for_leases(after.checkpoint, lambda held: held.token == after.token, deadline)
            self._tier.delete(note)
            self._tier.tidy(note.rpartition("/")[0])
