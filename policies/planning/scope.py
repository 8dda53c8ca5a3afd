"""Which actions of a plan a process may take. The mover and each command get the same plan."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from tierctl.policies.config.schema import Policy
from tierctl.policies.planning.actions import Action, Copy, CopyMarks, Delete, Replicate
from tierctl.policies.planning.context import Request
from tierctl.policies.planning.tasks import Place
from tierctl.tiers.layout import Generation

_NONE: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Scope:
    """For each kind of action, the names of the tiers on which it is allowed. Scope() allows nothing."""

    copies: frozenset[str] = _NONE
    replicas: frozenset[str] = _NONE
    marks: frozenset[str] = _NONE
    sweeps: frozenset[str] = _NONE
    deletions: frozenset[str] = _NONE
    deletions_for_room: frozenset[str] = _NONE
    urgent: frozenset[str] = _NONE
    """Further tiers that may get urgent copies, and the marks that precede those copies."""

    pinned_copies: frozenset[Place] = frozenset()
    """Further copies that may be made."""
    skipped_copies: frozenset[Place] = frozenset()
    """Copies that are not made, whatever the other fields say."""
    only_copies: frozenset[Place] | None = None
    """If this is set, no other copy is made."""

    generation: Generation | None = None
    """A job's generation. The scheduler deletes nothing once it sees a higher one."""
    flush_only: bool = False
    """The job is about to be killed, so the scheduler makes only urgent copies until its flush is done."""

    def allows(self, action: Action) -> bool:
        tier = action.tier
        if isinstance(action, Copy):
            place = tier, action.subject
            if place in self.skipped_copies or (
                self.only_copies is not None and place not in self.only_copies
            ):
                return False
            return (
                tier in self.copies or place in self.pinned_copies or (action.urgent and tier in self.urgent)
            )
        if isinstance(action, CopyMarks):
            return tier in self.marks or (action.urgent and tier in self.urgent)
        if isinstance(action, Delete):
            return tier in (self.deletions_for_room if action.for_room else self.deletions)
        return tier in (self.replicas if isinstance(action, Replicate) else self.sweeps)

    def without_deletions(self) -> "Scope":
        return replace(self, deletions=_NONE, deletions_for_room=_NONE)

    def without_routine_copies(self) -> "Scope":
        return replace(self, copies=_NONE, replicas=_NONE)

    @classmethod
    def everything_on(cls, tiers: frozenset[str]) -> "Scope":
        return cls(tiers, tiers, tiers, tiers, tiers, tiers)

    @classmethod
    def job(
        cls, policy: Policy, request: Request, *, generation: Generation | None, leads: bool, flush_only: bool
    ) -> "Scope":
        """The scope of a job's mover. Only the mover that `leads` the job acts on the shared tiers."""
        tiers = [tier for tier in policy.training_tiers if leads or tier.per_node]
        reachable = frozenset(tier.name for tier in tiers)
        auto = reachable & _promoted(policy, "auto")
        deletions = auto
        if generation is None:  # Such a job deletes only to get the memory for its first save.
            deletions = auto & {tier.name for tier in tiers if tier.is_memory and request.evict}
        return cls(
            copies=auto,
            replicas=reachable,
            marks=reachable if request.evict or request.flush else auto | (reachable & {policy.home.name}),
            sweeps=auto,
            deletions=deletions,
            deletions_for_room=deletions,
            urgent=reachable,
            generation=generation,
            flush_only=flush_only,
        )

    @classmethod
    def promote(cls, policy: Policy, *, shared_only: bool = False) -> "Scope":
        """The scope of `tierctl promote` without a checkpoint: the tiers that a mover would fill."""
        tiers = frozenset(tier.name for tier in policy.tiers if not (shared_only and tier.per_node))
        auto = tiers & _promoted(policy, "auto")
        return replace(cls.everything_on(auto), marks=auto | (tiers & {policy.home.name}))

    @classmethod
    def prune(cls, policy: Policy) -> "Scope":
        """The scope of `tierctl prune`. Deleting for room is left to the process that needs the room."""
        tiers = frozenset(tier.name for tier in policy.tiers)
        return cls(sweeps=tiers, deletions=tiers)

    @classmethod
    def clean(cls, policy: Policy, tiers: Iterable[str]) -> "Scope":
        """The scope of `tierctl clean`: it prunes these tiers, and copies their marks to home."""
        tiers = frozenset(tiers)
        return cls(marks=frozenset([policy.home.name]), sweeps=tiers, deletions=tiers)

    @classmethod
    def archive(cls, policy: Policy, pinned: Iterable[str]) -> "Scope":
        """The scope of `tierctl archive`: the nightly tiers, and marks and pins on home and shared tiers."""
        nightly = _promoted(policy, "nightly")
        shared = {tier.name for tier in policy.tiers if not tier.per_node} | {policy.home.name}
        pinned_copies = frozenset((tier, id) for id in pinned for tier in shared)
        return replace(cls.everything_on(nightly), marks=nightly | shared, pinned_copies=pinned_copies)


def _promoted(policy: Policy, how: str) -> frozenset[str]:
    return frozenset(tier.name for tier in policy.tiers if tier.promote == how)
