"""Manages the memory tier as a pool of slots, which are reserved once, within the capacity, and reused."""

import errno
import fcntl
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from typing import cast

from tierctl._native import Arena, Device
from tierctl.engine.memory.cgroups import memory_limit
from tierctl.engine.memory.slots import Slot, adopt_orphans, residents_of
from tierctl.errors import Error, Full
from tierctl.policies.config.schema import TierPolicy
from tierctl.policies.config.units import format_size
from tierctl.policies.planning.room import no_room
from tierctl.tiers import layout
from tierctl.tiers.drivers.posix import PosixDriver
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.log import ignoring, log

_PAUSE_FACTOR, _LONGEST_PAUSE = 3, 1.0
"""After it pins a block in the background, the pool pauses for `_PAUSE_FACTOR` times as long as that took,
up to `_LONGEST_PAUSE` seconds. Pinning holds GPU driver locks that all of a node's processes share."""


class Pool:
    """One rank's slots. The pools of a node's ranks share the tier's capacity.

    The methods raise `Full`, or another error of the tier, if even an empty tier could not hold the state.
    """

    def __init__(
        self,
        tier: Tier,
        settings: TierPolicy,
        replicas: int = 1,
        numa_node: Callable[[], int | None] = lambda: None,
    ) -> None:
        """Creates an empty pool. For each byte in a slot, the tier must have room for `replicas` bytes.

        `numa_node` tells where slots belong, which is only known once the state's GPUs are.
        """
        self.tier = tier
        self._driver = cast(PosixDriver, tier.driver)
        self._folder = tier.locate(layout.POOL)
        self._replicas = replicas
        self._settings = settings
        self._numa_node = numa_node
        self._target_count = 1 + ((settings.keep and settings.keep.last) or 1)
        """How many slots the pool keeps: one for each checkpoint that stays, and one for the next save."""
        self._lock = threading.Lock()
        self._slots: list[Slot] = []
        self._taken: Slot | None = None
        self._may_prepare = True
        self._lock_wanted = threading.Event()
        """Set while a caller waits for the lock. `prepare` then releases it after the current block."""

    def take(self, size: int) -> Slot | None:
        """Returns a free slot of this size, or None if a checkpoint must be evicted first."""
        self._lock_wanted.set()
        with self._lock:
            self._lock_wanted.clear()
            self._taken = None
            try:
                self._taken = self._find_slot(size, may_add=True)
            except Full as error:  # The last checkpoint may have been deleted just after `room` was called.
                log.debug("looking for a slot again: %s", error)
                self._taken = self._find_slot(size, may_add=True)
            return self._taken

    def release(self) -> None:
        """Releases the slot that `take` returned. The slot is free once no checkpoint links to it."""
        self._taken = None

    def prepare(self, size: int, device: Device | None) -> None:
        """Allocates and pins the next save's slot, which can take seconds. That save reports any failure."""
        with self._lock, ignoring(Error, OSError, RuntimeError, doing="preparing a slot for the next save"):
            if not self._may_prepare:
                return
            ready = self._find_slot(size, may_add=len(self._slots) < self._target_count)
            for spare in [slot for slot in self._free() if slot is not ready][1:]:
                if len(self._slots) > self._target_count:
                    self._discard(spare)
            adopted = (slot for slot in self._slots if slot.arena is None and slot.size == size)
            for slot in [ready] if ready else adopted:
                arena = slot.map(size, self._numa_node())
                if device:
                    self._pin_with_pauses(arena, device)

    def stop_preparing(self) -> None:
        """Turns `prepare` off, for a job that is about to end. `take` still makes the slots it needs."""
        self._may_prepare = False
        self._lock_wanted.set()

    def link(self, slot: Slot, name: str) -> None:
        """Hard-links the slot's file into a checkpoint, as `name` on the tier."""
        path = self.tier.locate(name)
        link = partial(os.link, slot.path, path)
        self.tier.watchdog.call(partial(self._driver.create_in, os.path.dirname(path), link))

    def close(self) -> None:
        self.stop_preparing()
        with self._lock:
            for slot in list(self._slots):
                self._discard(slot)
            with suppress(OSError):  # It does not exist, or another rank still has slots in it.
                os.rmdir(self._folder)

    def _pin_with_pauses(self, arena: Arena, device: Device) -> None:
        """Pins blocks until someone needs the pool. The save that takes the slot pins the rest."""
        while not self._lock_wanted.is_set():
            began = time.monotonic()
            if not arena.pin_block(device):
                return
            self._lock_wanted.wait(min(_PAUSE_FACTOR * (time.monotonic() - began), _LONGEST_PAUSE))

    def _free(self) -> list[Slot]:
        """The slots that can be written. Discards those that were deleted or that a reader still maps."""
        for slot in [slot for slot in self._slots if slot is not self._taken]:
            if slot.is_lost or (not slot.is_linked and slot.is_being_read):
                self._discard(slot)
        return [slot for slot in self._slots if slot is not self._taken and not slot.is_linked]

    def _find_slot(self, size: int, *, may_add: bool) -> Slot | None:
        """Maps the free slot that fits best, or with `may_add` a new one. None if there is no room now."""
        if not self._slots:
            self._slots += islice(adopt_orphans(self.tier, self._numa_node()), self._target_count)
        free = sorted(self._free(), key=lambda slot: (slot.arena is None, abs(slot.size - size)))
        if not free and not may_add:
            return None
        slot = free[0] if free else None
        try:
            if slot is None or slot.size < size or slot.arena is None:
                with self._node_lock():
                    if not self._make_room(size, growth=size - (slot.size if slot else 0), spares=free[1:]):
                        return None
                    if slot is None:
                        slot = self._driver.create_in(self._folder, partial(Slot.create, self.tier))
                        self._slots.append(slot)
                    slot.claim(size)
            slot.map(size, self._numa_node())
        except OSError as error:
            if slot:
                self._discard(slot)
            if error.errno == errno.ENOSPC:
                self._require_evictable(size, "it ran out of space")
                return None
            raise Full(
                f'tier "{self.tier.name}" cannot give {format_size(size)} of memory: {error}'
            ) from None
        return slot

    @contextmanager
    def _node_lock(self) -> Iterator[None]:
        """Locks the pool's folder, so that the ranks of a node claim room one at a time."""
        descriptor = self._driver.create_in(self._folder, partial(os.open, self._folder, os.O_RDONLY))
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # A child that was forked meanwhile has it open too.
            os.close(descriptor)

    def _make_room(self, size: int, growth: int, spares: list[Slot]) -> bool:
        """Returns whether the pool can grow by `growth`. Discards spare and orphaned slots if needed."""
        if growth > self.room(size):
            for spare in [*spares, *adopt_orphans(self.tier)]:
                self._discard(spare)
        if growth > (room := self.room(size)):
            self._require_evictable(size, f"{format_size(max(0, room))} is free")
        return growth <= room

    def _require_evictable(self, size: int, why: str) -> None:
        """Raises if the tier has no checkpoint to evict, since there will then never be room."""
        if not residents_of(self.tier):
            raise self._too_small(size, why)

    def _too_small(self, size: int, why: str) -> Full:
        where = self.tier.driver.path
        return Full(f'tier "{self.tier.name}" cannot hold a state of {format_size(size)}: {why} at {where}')

    def room(self, size: int) -> float:
        """How much the pool may grow, leaving enough for the record and manifest of a state of this size."""
        space = self.tier.space()
        total = min(space.total if space else float("inf"), memory_limit())
        capacity = min(self._settings.capacity, total) if self._settings.capacity else total / 2
        margin = (64 << 10) + size // 1000
        if (size + margin) * self._replicas > capacity:
            default = "" if self._settings.capacity else ", half of the total, since the policy sets none"
            raise self._too_small(size, f"the capacity is {format_size(capacity)}{default},")
        used = max(_bytes_under(self.tier.locate()), self._replicas * _bytes_under(self._folder))
        return min(capacity - used, space.free if space else capacity) / self._replicas - margin

    def require_room(self, step: int, size: int) -> None:
        """Raises `Full` unless a folder of this size fits on the tier, beside the pool."""
        if (room := self.room(size)) < size:
            raise Full(no_room(self._settings, step, size, max(0, room)))

    def _discard(self, slot: Slot) -> None:
        self._slots = [other for other in self._slots if other is not slot]
        slot.discard()


def _bytes_under(folder: str) -> int:
    """The size of all files below the folder. Hard links to one file count once."""
    sizes = {}
    for inner, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                found = os.lstat(os.path.join(inner, name))
                sizes[found.st_ino] = max(found.st_size, found.st_blocks * 512)
    return sum(sizes.values())
