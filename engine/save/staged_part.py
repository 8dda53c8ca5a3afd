"""A rank's part of a checkpoint, between its snapshot and its first tier."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import ClassVar, Literal

from tierctl.engine.storage.copy_writer import CopyWriter
from tierctl.engine.storage.transfer import RateLimiter
from tierctl.tiers.format.manifest import Manifest, Record
from tierctl.tiers.tier import Tier


class StagedPart(ABC):
    """What one rank has to write in a commit: a snapshot of tensors, or the files of a folder."""

    kind: ClassVar[Literal["state", "files"]]
    size: int
    sections: Mapping[str, int] = {}
    """The size of each of a snapshot's sections."""
    weights: Sequence[str] = ()
    """The paths of the weights, if they are stored apart."""
    is_checked = False
    """Whether its parameters were checked for NaN and infinity."""
    tensor_paths: Sequence[str] = ()
    parameter_paths: Sequence[str] = ()

    @abstractmethod
    def can_commit_to(self, tier: Tier) -> bool: ...

    @abstractmethod
    def write(
        self, writer: CopyWriter, checkpoint: Manifest, part: int, limiter: RateLimiter
    ) -> tuple[Record, Counter[str]]:
        """Writes the data files. Returns the part's record, and each section's size on the tier.

        `checkpoint` is the manifest as far as it is known.
        It is called again for each tier that is tried, so a failure on one tier does not lose the part.
        """

    def base_digest(self) -> str | None:
        """The SHA-256 of the part's base, if it has one. The first call reads the base."""
        return None

    def nonfinite_parameters(self) -> list[tuple[int, str, bool]]:
        """After `write`: each parameter with a NaN or an infinity, as (index, path, is_trainable)."""
        return []

    def has_nan(self, index: int) -> bool:
        """Whether that parameter has a NaN, and not only infinities. This may read the part again."""
        return False
