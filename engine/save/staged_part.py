"""A rank's part between its capture and its first tier."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Literal, NamedTuple

from tierctl.engine.storage.transfer import RateLimiter
from tierctl.tiers.copy_files import CopyFiles
from tierctl.tiers.format.manifest import Record
from tierctl.tiers.tier import Tier


class Finding(NamedTuple):
    """A parameter in which a rank found a NaN or an infinity."""

    order: int
    """Its place among the rank's tensors."""
    path: str
    is_trainable: bool
    is_new: bool
    """Whether this is the first checkpoint that has it, as far as the rank knows."""


class Written(NamedTuple):
    """A rank's word that its part is on the tier."""

    record_size: int
    record_checksum: int
    bytes: int
    saved: int
    """By compression."""
    stall: float
    findings: list[Finding]


class StagedPart(ABC):
    kind: ClassVar[Literal["state", "files"]]
    size: int
    is_checked = False
    """Whether NaN and infinity were counted in its parameters."""
    tensor_paths: Sequence[str] = ()
    parameter_paths: Sequence[str] = ()

    @abstractmethod
    def can_commit_to(self, tier: Tier) -> bool: ...

    @abstractmethod
    def write(self, files: CopyFiles, part: int, limiter: RateLimiter) -> tuple[Record, int]:
        """Returns the record, and the bytes that the files take up there.

        Called for each tier that is tried, so a failing tier costs nothing but time.
        """

    def nonfinite_parameters(self) -> list[tuple[int, str, bool]]:
        """After `write`: the index and path of each with NaN or infinity, and whether it is trainable."""
        return []

    def has_nan(self, index: int) -> bool:
        """Whether one of those has a NaN, and not only infinities. It may read the part again."""
        return False
