"""What a Checkpointer and its mover tell each other, as one line of JSON each."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass(frozen=True)
class MoverRequest:
    """All that the job wants just now, so that a restarted mover needs only the last."""

    serial: int = 0
    generation: list[int | str] | None = None
    committed: str | None = None
    """The tier on which the job last sealed a checkpoint."""
    attempt: int = 0
    """Raised by a waiting caller, for a fresh look and a new try at whatever failed."""
    evict: str | None = None
    incoming: int | None = None
    """The size of the saves that go straight to `committed`."""
    final: str | None = None
    release: bool = False
    rescue: str | None = None
    hurry: bool = False
    """Make no copy but the rescue: the job is about to be killed."""
    node: int = 0
    nodes: int = 1
    partners: list[list[Any]] = field(default_factory=list)
    """The address and the parts of each node for which this one keeps replicas."""
    lending: list[Any] | None = None
    """The descriptor of the socket on which partners fetch this node's parts, and their secret."""
    whole: dict[str, str] = field(default_factory=dict)
    broken: list[str] = field(default_factory=list)
    event: dict[str, Any] | None = None
    """For the journal. Unlike the rest, it is said only once."""


@dataclass(frozen=True)
class MoverStatus:
    serial: int = -1
    """The last orders that the plan takes into account."""
    working: list[str] = field(default_factory=list)
    """The tiers on which something is left to do, other than what has failed."""
    progress: int = 0
    """Grows while work gets done."""
    pending: list[tuple[str, str, str | None]] = field(default_factory=list)
    """The copies to make: checkpoint, tier, and the failure if the last try failed."""
    failures: list[str] = field(default_factory=list)
    blind: str | None = None
    """Why the tier on which the job last sealed cannot be listed."""
    damaged: dict[str, str] = field(default_factory=dict)
    replaced: list[int | str] | None = None
    """The job's generation, if a higher one exists."""
    sealed: list[tuple[str, str]] = field(default_factory=list)
    """The (checkpoint, tier) of each copy not reported before."""
    shares: dict[str, list[str]] = field(default_factory=dict)
    """For each of the node's tiers, the job's latest checkpoints of which it has all that it should."""
    needs_rescue: str | None = None
    """What must leave memory for a shared tier, to which only the leader's mover can send it."""
    warnings: list[str] = field(default_factory=list)

    def is_settled(self, serial: int) -> bool:
        """Whether all that could be done about those orders is done."""
        return self.serial >= serial and not self.working


def encode(message: MoverRequest | MoverStatus) -> bytes:
    return json.dumps(asdict(message)).encode() + b"\n"
