"""Starts the drain to a local disk while the snapshot is still being taken.

The first rank of a node reports how far its slot is filled, and the mover writes those bytes into a file
without a name. If the planner then copies the checkpoint to that disk, the copy continues that file. One
rank's part is enough to keep the disk busy until the commit.
"""

import secrets
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import dataclass, field
from datetime import datetime, timezone
from functools import partial

from tierctl._native import FileView
from tierctl.engine.mover.protocol import Message
from tierctl.engine.storage.run import Run
from tierctl.errors import TierError
from tierctl.policies.planning.room import room_in
from tierctl.policies.planning.wanted_copies import takes_new_save
from tierctl.tiers.blocks import BLOCK
from tierctl.tiers.drivers.early_file import EarlyFile
from tierctl.tiers.drivers.per_node import LocalDriver
from tierctl.tiers.inventory import Inventory
from tierctl.tiers.util.log import ignoring
from tierctl.tiers.util.threads import try_to_spawn

MIN_SIZE = 4 * BLOCK
"""A smaller snapshot is complete before the mover could start."""
_REPORT_TIMEOUT, _PLANNING_TIMEOUT = 30.0, 5.0
"""For how many seconds an idle disk keeps the file: before the commit, and after it."""


class SlotProgress(Message):
    """The trainer's report on the snapshot that it is taking."""

    snapshot: str
    """A token that tells one snapshot from the next."""
    slot: str
    """The path of the slot's file."""
    step: int
    size: int
    ready: int = 0
    """How many bytes at the start of the slot are final."""
    name: str | None = None
    """Once it is part of a checkpoint, the file's name on a tier."""


class SlotReporter:
    """The trainer's side: reports on one snapshot. Any thread may call it."""

    def __init__(self, send: Callable[[SlotProgress], None], slot: str, step: int, size: int) -> None:
        self._send = send
        self._new = partial(SlotProgress, snapshot=secrets.token_hex(8), slot=slot, step=step, size=size)
        self._size, self._ready = size, -1

    def filled(self, count: int) -> None:
        if count > self._ready:
            self._ready = count
            self._send(self._new(ready=count))

    def linked(self, name: str) -> None:
        self._send(self._new(ready=self._size, name=name))


@dataclass
class _Drain:
    """The early drain of one snapshot."""

    progress: SlotProgress
    reported_at: float = field(default_factory=time.monotonic)
    file: EarlyFile | None = None


class EarlyDrain:
    """The mover's side. No method waits for the disk."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._lock = threading.Lock()
        self._drain: _Drain | None = None
        self._writing: Future[None] | None = None
        self._offered: str | None = None
        self._inventory: Inventory | None = None
        """None unless the disk is idle."""
        self._driver: LocalDriver | None = None
        first, *lower = run.policy.tiers
        if first.is_memory and lower and (tier := run.tiers.get(lower[0].name)):
            is_plain = not (tier.compression or run.bandwidth(run.tiers[first.name], tier))
            self._tier = lower[0]
            self._driver = tier.driver if is_plain and isinstance(tier.driver, LocalDriver) else None

    def update(self, progress: SlotProgress) -> None:
        """Handles a report, on the thread that has read it. It is quick, since the snapshot has priority."""
        if not self._driver:
            return
        with self._lock:
            if not (drain := self._drain) or drain.progress.snapshot != progress.snapshot:
                self._drop()
                drain = self._drain = _Drain(progress)
                if not progress.name and self._is_worthwhile(progress):
                    self._writing = try_to_spawn(partial(self._write, self._driver, drain))
            drain.progress, drain.reported_at = progress, time.monotonic()
            self._pass_on(self._driver, drain)

    def observe(self, inventory: Inventory, working: Collection[str]) -> None:
        """Takes note of the mover's state, and deletes the file if no copy will continue it.

        `working` has the tiers with work left.
        """
        if not self._driver:
            return
        with self._lock:
            self._inventory = None if self._tier.name in working else inventory
            if self._inventory and (drain := self._drain):
                silent = time.monotonic() - drain.reported_at
                if silent > (_PLANNING_TIMEOUT if drain.progress.name else _REPORT_TIMEOUT):
                    self._drop()

    def _is_worthwhile(self, progress: SlotProgress) -> bool:
        """Whether the disk is idle, will probably take the checkpoint, and has room for the file twice.

        The planner does not know of the file, and must still find room for the whole copy.
        """
        policy, inventory = self._run.policy, self._inventory
        if inventory is None or (self._writing and not self._writing.done()):
            return False
        if (listing := inventory[self._tier.name]).error:
            return False
        earlier = (copy.footprint for copy in inventory[policy.tiers[0].name].copies.values())
        has_room = room_in(self._tier, listing) > progress.size + max([progress.size, *earlier])
        now = datetime.now(timezone.utc)
        return has_room and takes_new_save(policy, self._tier, listing, progress.step, now)

    def _write(self, driver: LocalDriver, drain: _Drain) -> None:
        with ignoring(OSError, TierError, doing="starting the drain early"):
            # It takes no lock, so the pool can reuse the slot of a failed save at once. No copy continues
            # that save's file. Only the kernel reads the mapping, so a shortened slot just fails a write.
            with open(drain.progress.slot, "rb") as slot:
                source = memoryview(FileView(slot.fileno()))
            if len(source) != drain.progress.size:
                return
            file = driver.create_early(self._run.policy.run, len(source))
            with self._lock:
                # It may have been dropped meanwhile, or its copy may have begun without the file.
                if drain is not self._drain or drain.progress.name:
                    return
                drain.file = file
                self._pass_on(driver, drain)
            file.write_from(source)

    def _pass_on(self, driver: LocalDriver, drain: _Drain) -> None:
        if drain.file:
            drain.file.set_ready(drain.progress.ready)
            if drain.progress.name and not self._offered:
                self._offered = f"{self._run.policy.run}/{drain.progress.name}"
                driver.early_files[self._offered] = drain.file

    def _drop(self) -> None:
        """Forgets the last snapshot. A file that a copy has taken is left to that copy."""
        drain, self._drain = self._drain, None
        offered, self._offered = self._offered, None
        if drain:
            is_taken = offered and self._driver and self._driver.early_files.pop(offered, None) is None
            if drain.file and not is_taken:
                drain.file.stop()
                try_to_spawn(drain.file.close)
