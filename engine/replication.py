"""Adds a partner node's parts to this node's copy, so that they outlive the partner."""

from collections.abc import Sequence

from tierctl.engine.reader import Reader
from tierctl.engine.transfer import Pace, Sender
from tierctl.errors import Corrupt, Unreachable
from tierctl.tiers.copies import CopyFiles
from tierctl.tiers.manifest import Manifest
from tierctl.tiers.tier import Tier

Partner = tuple[Sequence[Tier], Sequence[int]]
"""Its tiers, and its parts."""


def replicate(checkpoint: str, tier: Tier, partners: Sequence[Partner], pace: Pace) -> Manifest:
    """The copy is sealed throughout, and its manifest is replaced once the further parts are there."""
    with tier.writing(checkpoint):
        copy = tier.manifest(checkpoint)
        spare, added = list[int](), 0
        for tiers, parts in partners if copy.spare is None else ():
            with Reader(copy.as_saved(), tiers, purpose="move") as reader:
                sender = Sender(reader, CopyFiles.of(tier, copy), pace)
                try:
                    for part in parts:
                        sender.send(part)
                except Corrupt as error:  # Which must not count against this node's own parts.
                    raise Unreachable(str(error)) from None
            spare, added = [*spare, *parts], added + sender.size - sender.saved
        if spare:
            copy = copy.model_copy(update={"spare": tuple(spare), "stored_bytes": copy.footprint + added})
            tier.seal(copy)
        return copy
