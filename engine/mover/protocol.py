"""The messages between a `MoverClient` and its `MoverDaemon`. Each is one line of JSON on a pipe.

The client sends the policy, then a `MoverSetup`, then any number of `MoverRequest`. The daemon sends a
`MoverStatus` whenever its state changes.
"""

import json
from typing import NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict

from tierctl.engine.distributed.rpc import Address
from tierctl.engine.storage.journal import Event
from tierctl.tiers.layout import Generation, Position


class Message(BaseModel):
    """The base of all messages. Validation errors omit the input, since that may hold the job's secret."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, hide_input_in_errors=True)


class PartSource(NamedTuple):
    """The mover of another node, and the parts to fetch from it."""

    address: Address
    parts: list[int]


class RebuildOrder(Message):
    """The parts of an earlier job's checkpoint that a node is to add to one of its tiers."""

    checkpoint: str
    tier: str
    parts: list[int]
    held: list[int]
    """Those of the parts that no node has as its own. This node will copy them to lower tiers."""
    sources: list[PartSource]
    """The nodes that have the parts. The shared tiers are tried after them."""
    marks: list[str]
    """The names of the marks that must outlive the other nodes too: the job's start, and the pins."""


class MoverSetup(Message):
    """The mover's node and peers, which never change during a job."""

    node: int = 0
    nodes: int = 1
    peers: dict[str, list[PartSource]] = {}
    """For each tier with replicas, the nodes whose parts this node stores there."""
    listener: tuple[int, str] | None = None
    """The descriptor of the socket on which other movers fetch this node's parts, and their secret."""


class MoverRequest(Message):
    """Everything that the job wants at present, so that a restarted mover needs only the last request."""

    serial: int = 0
    generation: Generation | None = None
    commit_tier: str | None = None
    """The tier on which the job last sealed a checkpoint, or is about to."""
    incoming: int | None = None
    """The bytes that `commit_tier` must have free for the next save."""
    attempt: int = 0
    """A higher number makes the mover list the tiers again and retry what has failed."""
    evict: str | None = None
    """The checkpoint whose memory a save is waiting for."""
    final: str | None = None
    """The last checkpoint of a job that is closing."""
    release: bool = False
    """Whether to free the memory tier of every checkpoint that a lower tier has."""
    flush: str | None = None
    """The checkpoint that must reach a shared tier, whatever the policy says."""
    flush_only: bool = False
    """Whether other copies must wait for the flush, because the job is about to be killed."""
    whole: dict[str, Position] = {}
    """For each per-node tier, the newest checkpoint that is known to be there on all nodes."""
    broken: list[str] = []
    """The checkpoints of earlier jobs with a part that no node has."""
    rebuilds: list[RebuildOrder] | None = None
    """None unless some node of the job rebuilds replicas. With an empty list, this node only serves parts."""
    events: list[Event] = []
    """The trainer's events, for the journal. Unlike the other fields, they are sent only once."""

    @property
    def only_rebuilds(self) -> bool:
        """Whether the job has not begun to save, so that the mover must change nothing but the replicas."""
        return self.rebuilds is not None and not (self.generation or self.commit_tier or self.flush)


class PendingCopy(NamedTuple):
    """A copy that the mover still has to make. `failure` is set if its last attempt failed."""

    checkpoint: str
    tier: str
    failure: str | None


class MoverStatus(Message):
    """The state of the mover's work. `sealed`, `logs` and `events` have only what is new."""

    serial: int = -1
    """The last request that the mover's plan takes into account."""
    working: list[str] = []
    """The tiers with work left, not counting work that has failed."""
    progress: int = 0
    """A counter that grows while work gets done."""
    pending: list[PendingCopy] = []
    failures: list[str] = []
    listing_error: str | None = None
    """Why the request's `commit_tier` cannot be listed."""
    damaged: dict[str, str] = {}
    """The checkpoints of which no intact copy was found, each with its error."""
    replaced: Generation | None = None
    """The job's generation, if a higher one exists."""
    sealed: list[tuple[str, str]] = []
    """The checkpoint and the tier of each copy."""
    shares: dict[str, list[str]] = {}
    """For each per-node tier, the job's newest checkpoints whose share and replicas are all there."""
    needs_flush: str | None = None
    """A checkpoint whose eviction needs a copy to a shared tier. Only node 0's mover can start that copy."""
    logs: list[tuple[int, str]] = []
    """The level and the text of each log record."""
    events: list[Event] = []
    """What the mover has recorded in the journal, without the trainer's own events."""

    def is_drained(self, serial: int) -> bool:
        """Whether the mover has done all that it can for the request with that serial number."""
        return self.serial >= serial and not self.working

    def explain(self, message: str) -> str:
        """Appends to `message` the mover's failures, or else the tiers to which it is still copying."""
        tiers = ", ".join(sorted({f'"{copy.tier}"' for copy in self.pending}))
        cause = "; ".join(self.failures) or (tiers and f"still copying to {tiers}")
        return f"{message}: {cause}" if cause else message


M = TypeVar("M", bound=Message)


def encode(message: Message) -> bytes:
    # pydantic's own JSON refuses lone surrogates, which the name of a file in an error may have.
    return json.dumps(message.model_dump(mode="json")).encode() + b"\n"


def decode(kind: type[M], line: bytes) -> M:
    return kind.model_validate(json.loads(line))
