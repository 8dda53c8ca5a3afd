"""The memory tier as a pool of slots: reserved once, within the capacity, and reused."""

import errno
import fcntl
import os
import threading
import time
from collections.abc import Iterator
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
from tierctl.tiers import layout
from tierctl.tiers.drivers.posix import PosixDriver
from tierctl.tiers.tier import Tier

_PAUSE_FACTOR, _LONGEST_PAUSE = 3, 1.0
"""Pinning holds driver locks that all of a node's processes share. So each block that is pinned in the
background is followed by a pause this many times as long, up to this many seconds."""


class Pool:
    """Raises Full, or another error of the tier, where it could not hold a state even if empty."""

    def __init__(self, tier: Tier, settings: TierPolicy, replicas: int = 1) -> None:
        """For each byte of its slots, the tier holds `replicas` bytes. Each rank of a node has a pool."""
        self._replicas = replicas
        self.tier = tier
        self._capacity = settings.capacity
        self._steady_count = 1 + ((settings.keep and settings.keep.last) or 1)
        self._lock = threading.Lock()
        self._slots: list[Slot] = []
        self._taken: Slot | None = None
        self._may_prepare = True
        self._wanted = threading.Event()
        """Set while a caller waits for the lock, which `prepare` then gives up after the next block."""

    def take(self, size: int) -> Slot | None:
        """A free slot of this size; or None, until the oldest occupant has gone."""
        with self._lock_soon():
            self._taken = None
            try:
                self._taken = self._free_slot(size, may_add=True)
            except Full:  # The last occupant may have left between the look for room and the look for it.
                self._taken = self._free_slot(size, may_add=True)
            return self._taken

    def give_back(self) -> None:
        self._taken = None

    def prepare(self, size: int, device: Device | None) -> None:
        """Get the next save's slot ready, which takes seconds at first. Failures can wait for that save."""
        with self._lock, suppress(Error, OSError, RuntimeError):
            if not self._may_prepare:
                return
            ready = self._free_slot(size, may_add=len(self._slots) < self._steady_count)
            for spare in [slot for slot in self._free() if slot is not ready][1:]:
                if len(self._slots) > self._steady_count:
                    self._discard(spare)
            inherited = (slot for slot in self._slots if slot.arena is None and slot.size == size)
            for slot in [ready] if ready else inherited:
                arena = slot.map(size)
                if device:
                    self._pin_with_pauses(arena, device)

    def stop_preparing(self) -> None:
        """For a job that is about to end. Slots are still made for the saves that need them."""
        self._may_prepare = False
        self._wanted.set()

    def link(self, slot: Slot, name: str) -> None:
        path = self.tier.locate(name)
        link = partial(os.link, slot.path, path)
        self.tier.watchdog.call(partial(self._driver.create_in, os.path.dirname(path), link))

    def close(self) -> None:
        self.stop_preparing()
        with self._lock:
            for slot in list(self._slots):
                self._discard(slot)
            with suppress(OSError):
                os.rmdir(self.tier.locate(layout.POOL))

    @contextmanager
    def _lock_soon(self) -> Iterator[None]:
        self._wanted.set()
        with self._lock:
            self._wanted.clear()
            yield

    def _pin_with_pauses(self, arena: Arena, device: Device) -> None:
        """The save that takes the slot pins whatever is left."""
        while not self._wanted.is_set():
            began = time.monotonic()
            if not arena.pin_block(device):
                return
            self._wanted.wait(min(_PAUSE_FACTOR * (time.monotonic() - began), _LONGEST_PAUSE))

    @property
    def _driver(self) -> PosixDriver:
        return cast(PosixDriver, self.tier.driver)

    def _free(self) -> list[Slot]:
        for slot in [slot for slot in self._slots if slot is not self._taken]:
            if slot.is_lost or (not slot.is_occupied and slot.is_being_read):
                self._discard(slot)
        return [slot for slot in self._slots if slot is not self._taken and not slot.is_occupied]

    def _free_slot(self, size: int, *, may_add: bool) -> Slot | None:
        if not self._slots:
            self._slots += islice(adopt_orphans(self.tier), self._steady_count)
        free = sorted(self._free(), key=lambda slot: (slot.arena is None, abs(slot.size - size)))
        if not free and not may_add:
            return None
        slot = free[0] if free else None
        try:
            if slot is None or slot.size < size or slot.arena is None:
                with self._turn():
                    if not self._has_room(size, size - (slot.size if slot else 0), free[1:]):
                        return None
                    if slot is None:
                        slot = self._driver.create_in(
                            self.tier.locate(layout.POOL), partial(Slot.create, self.tier)
                        )
                        self._slots.append(slot)
                    slot.claim(size)
            slot.map(size)
        except OSError as error:
            if slot:
                self._discard(slot)
            if error.errno == errno.ENOSPC:
                self._require_occupant(size, "it ran out of space")
                return None
            raise Full(
                f'tier "{self.tier.name}" cannot give {format_size(size)} of memory: {error}'
            ) from None
        return slot

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """The ranks of a node share the capacity, and so look for room one at a time."""
        folder = self.tier.locate(layout.POOL)
        descriptor = self._driver.create_in(folder, partial(os.open, folder, os.O_RDONLY))
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # A child that was forked meanwhile has it open too.
            os.close(descriptor)

    def _has_room(self, size: int, growth: int, spares: list[Slot]) -> bool:
        if growth > self.room(size):
            for spare in [*spares, *adopt_orphans(self.tier)]:
                self._discard(spare)
        if growth > (room := self.room(size)):
            self._require_occupant(size, f"{format_size(max(0, room))} is free")
        return growth <= room

    def _require_occupant(self, size: int, why: str) -> None:
        """Without one that could leave, there will never be room."""
        if not residents_of(self.tier):
            raise self._too_small(size, why)

    def _too_small(self, size: int, why: str) -> Full:
        where = self.tier.driver.path
        return Full(f'tier "{self.tier.name}" cannot hold a state of {format_size(size)}: {why} at {where}')

    def room(self, size: int) -> float:
        """How much the pool may grow, leaving enough for the record and manifest of a state of this size."""
        space = self.tier.space()
        total = min(space.total if space else float("inf"), memory_limit())
        capacity = min(self._capacity, total) if self._capacity else total / 2
        margin = (64 << 10) + size // 1000
        if (size + margin) * self._replicas > capacity:
            default = "" if self._capacity else ", half of what there is, since the policy sets none"
            raise self._too_small(size, f"the capacity is {format_size(capacity)}{default},")
        used = max(
            _bytes_under(self.tier.locate()), self._replicas * _bytes_under(self.tier.locate(layout.POOL))
        )
        return min(capacity - used, space.free if space else capacity) / self._replicas - margin

    def _discard(self, slot: Slot) -> None:
        self._slots = [other for other in self._slots if other is not slot]
        slot.discard()


def _bytes_under(folder: str) -> int:
    sizes = {}
    for inner, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                found = os.lstat(os.path.join(inner, name))
                sizes[found.st_ino] = max(found.st_size, found.st_blocks * 512)
    return sum(sizes.values())
