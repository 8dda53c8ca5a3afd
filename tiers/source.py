"""Reads ranges of one stored file."""

from collections.abc import Callable
from functools import partial

from tierctl.tiers.blocks import Buffers
from tierctl.tiers.driver import Driver
from tierctl.tiers.watchdog import Watchdog

Source = Callable[[int, int], memoryview]
"""From an offset and a size to those bytes, unchecked. Short where the stored file is."""


def open_source(driver: Driver, watchdog: Watchdog, name: str, buffers: Buffers, mapped: bool) -> Source:
    if mapped and (whole := watchdog.call(partial(driver.map, name))) is not None:
        return lambda offset, length: whole[offset : offset + length]
    read_at = watchdog.call(partial(driver.open, name))

    def read(offset: int, length: int) -> memoryview:
        buffer = buffers.take(length)
        return buffer[: watchdog.call(partial(read_at, offset, buffer))]

    return read
