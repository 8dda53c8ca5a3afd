"""The driver for any URL that fsspec knows."""

from tierctl.tiers.drivers.fsspec.driver import FsspecDriver, FsspecOptions

__all__ = ["FsspecDriver", "FsspecOptions"]
