"""Reads ranges of one stored file."""

from functools import partial

from tierctl.tiers.blocks import Buffers, Source
from tierctl.tiers.driver import Driver
from tierctl.tiers.watchdog import Watchdog


def open_source(driver: Driver, watchdog: Watchdog, name: str, buffers: Buffers, mapped: bool) -> Source:
    read_at = watchdog.call(partial(driver.open, name))

    def read(offset: int, length: int) -> memoryview:
        buffer = buffers.take(length)
        return buffer[: watchdog.call(partial(read_at, offset, buffer))]

    return read
