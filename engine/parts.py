"""A rank's part between its capture and its first tier."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar, Literal, NamedTuple

from tierctl.engine.transfer import Pace
from tierctl.tiers.copies import CopyFiles
from tierctl.tiers.manifest import Record
from tierctl.tiers.tier import Tier


class Written(NamedTuple):
    """A rank's word that its part is on the tier."""

    record_size: int
    record_checksum: int
    bytes: int
    saved: int
    """By compression."""
    stall: float


class Captured(ABC):
    kind: ClassVar[Literal["state", "files"]]
    size: int
    scopes: Mapping[str, list[int]] = {}

    @abstractmethod
    def can_land_on(self, tier: Tier) -> bool: ...

    @abstractmethod
    def write(self, files: CopyFiles, part: int, pace: Pace) -> tuple[Record, int]:
        """Returns the record, and the bytes that the files take up there.

        Called for each tier that is tried, so a failing tier costs nothing but time.
        """
