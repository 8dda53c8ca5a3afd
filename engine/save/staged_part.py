"""A rank's part of a checkpoint, between its snapshot and its first tier."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Literal

from tierctl.engine.storage.transfer import RateLimiter
from tierctl.tiers.copy_files import CopyFiles
from tierctl.tiers.format.manifest import Record
from tierctl.tiers.tier import Tier


class StagedPart(ABC):
    """What one rank has to write in a commit: a snapshot of tensors, or the files of a folder."""

    kind: ClassVar[Literal["state", "files"]]
    size: int
    is_checked = False
    """Whether its parameters were checked for NaN and infinity."""
    tensor_paths: Sequence[str] = ()
    parameter_paths: Sequence[str] = ()

    @abstractmethod
    def can_commit_to(self, tier: Tier) -> bool: ...

    @abstractmethod
    def write(self, files: CopyFiles, part: int, limiter: RateLimiter) -> tuple[Record, int]:
        """Writes the data files. Returns the part's record, and the bytes that the files take on the tier.

        It is called again for each tier that is tried, so a failure on one tier does not lose the part.
        """

    def nonfinite_parameters(self) -> list[tuple[int, str, bool]]:
        """After `write`: each parameter with a NaN or an infinity, as (index, path, is_trainable)."""
        return []

    def has_nan(self, index: int) -> bool:
        """Whether that parameter has a NaN, and not only infinities. This may read the part again."""
        return False
