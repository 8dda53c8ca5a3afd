"""Adds the marks that users set: pins, annotations and rollbacks."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from tierctl.engine.operations.context import CommandContext
from tierctl.engine.storage.journal import Event
from tierctl.errors import Denied, Full, NotFound, Refused
from tierctl.policies.config.fields import suggest
from tierctl.policies.planning.actions import CopyMarks, applied
from tierctl.policies.planning.generations import unfinished_job
from tierctl.policies.planning.lineage import Lineage, line_through, passed_by
from tierctl.tiers.format.leases import node_name
from tierctl.tiers.format.manifest import Manifest, Metrics
from tierctl.tiers.format.marks import Annotation, Pin, Start, Unpin, check_label
from tierctl.tiers.layout import Generation
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.log import ignoring

_DELETER_TIMEOUT = 60.0


def pin(context: CommandContext, checkpoint: Manifest, label: str) -> None:
    """Pins the checkpoint. A label in use is refused, since moving it would unpin another checkpoint."""
    check_label(label)
    labelled = {pin.checkpoint for pin in context.inventory.marks.pins if pin.label == label}
    if checkpoint.id in labelled:
        return
    if labelled:
        raise Refused(f'the label "{label}" is on {max(labelled)} already; choose another, or unpin it first')
    with _protected(context, checkpoint):
        event = Event(action="pin", checkpoint=checkpoint.id, reason=label)
        context.add_marks([Pin(checkpoint=checkpoint.id, label=label)], event)


def unpin(context: CommandContext, label: str, only: str | None = None) -> None:
    """Removes the label from every checkpoint that has it, or from the one with the id `only`.

    `only` is an id because a label can be on two checkpoints of one step, or on one with no copy left.
    """
    context.require_home()
    pins = context.inventory.marks.pins
    matching = [pin for pin in pins if pin.label == label]
    if not matching:
        advice = suggest(label, {pin.label for pin in pins}) if pins else "it has no pins at all"
        raise NotFound(f'the run has no pin with the label "{label}"; {advice}')
    if only is not None:
        ids = sorted({pin.checkpoint for pin in matching})
        if only not in ids:
            raise NotFound(f'the label "{label}" is not on the id "{only}", but on {", ".join(ids)}')
        matching = [pin for pin in matching if pin.checkpoint == only]
    for pin in matching:
        event = Event(action="unpin", checkpoint=pin.checkpoint, reason=label)
        context.add_marks([Unpin(pin=pin.token)], event)


def annotate(context: CommandContext, checkpoint: Manifest, metrics: Metrics) -> None:
    """Adds metrics to the checkpoint, or replaces those of the same names."""
    earlier = (note for note in context.inventory.marks.of(Annotation) if note.checkpoint == checkpoint.id)
    revision = 1 + max((note.revision for note in earlier), default=0)
    reason = " ".join(f"{name}={value}" for name, value in metrics.items())
    mark = Annotation(checkpoint=checkpoint.id, metrics=metrics, revision=revision)
    with _protected(context, checkpoint):  # The new value may make it the best, which must not be deleted.
        context.add_marks([mark], Event(action="annotate", checkpoint=checkpoint.id, reason=reason))


def abandoned_by_rollback(context: CommandContext, checkpoint: Manifest) -> list[Manifest]:
    """Returns the live and the unseen checkpoints that a rollback would abandon, oldest first."""
    mark = CopyMarks((_rollback_mark(context, checkpoint),), context.run.home.name)
    live_after = Lineage(applied(context.inventory, [mark])).live
    now = Lineage(context.inventory)
    kept = now.live | {id: other for id, other in now.unseen.items() if not now.is_unrelated(other)}
    return [
        other for id, other in context.inventory.checkpoints.items() if id in kept and id not in live_after
    ]


def unseen_while_training(context: CommandContext) -> list[Manifest]:
    """Returns the unseen checkpoints, if a job may still be running and its latest has not diverged."""
    lineage = Lineage(context.inventory)
    is_training = unfinished_job(context.inventory) and lineage.latest and not lineage.latest.diverged
    return list(lineage.unseen.values()) if is_training else []


def abandon_unseen(context: CommandContext, unseen: list[Manifest]) -> None:
    """Lets the keep rules delete these unseen checkpoints. Unlike a rollback, it begins no generation."""
    for checkpoint in unseen:
        mark = Annotation(checkpoint=checkpoint.id, metrics={}, revision=0, given_up=True)
        event = Event(action="annotate", checkpoint=checkpoint.id, reason="left to the keep rules")
        context.add_marks([mark], event)


def rollback(context: CommandContext, checkpoint: Manifest) -> None:
    """Makes the checkpoint the latest, and deletes nothing.

    It writes its mark even for the latest visible checkpoint, because another node may hold later ones.
    """
    context.require_home()
    abandoned = len(abandoned_by_rollback(context, checkpoint))
    event = Event(action="rollback", checkpoint=checkpoint.id, reason=f"checkpoints abandoned: {abandoned}")
    with _protected(context, checkpoint):
        context.add_marks([_rollback_mark(context, checkpoint)], event)
    if context.dry_run:
        return
    context.refresh_marks()
    latest = Lineage(context.inventory).latest
    if latest is None or latest.id != checkpoint.id:
        raise Refused('another job or rollback came first, so this one does not count; see "tierctl ls"')


def _rollback_mark(context: CommandContext, checkpoint: Manifest) -> Start:
    """Returns the `Start` mark of a rollback to the checkpoint.

    It abandons all but the checkpoint and its ancestors, except what is on unreachable shared tiers.
    """
    run, inventory = context.run, context.inventory
    line = line_through(checkpoint)
    return Start(
        generation=Generation.after(Lineage(inventory).highest),
        line=line,
        by="rollback",
        node=node_name(),
        unlisted=tuple(tier for tier in run.unlisted(inventory) if not run.policy.tier(tier).per_node),
        passed=passed_by(line, (other.position for other in inventory.checkpoints.values())) or None,
        named=True,
    )


@contextmanager
def _protected(context: CommandContext, checkpoint: Manifest) -> Iterator[None]:
    """Holds a lease on the lowest copy, so that any deleter has either finished or will see the new mark."""
    context.require_home()
    for tier in reversed(context.run.sources(context.inventory, checkpoint)):
        with ExitStack() as lease:
            if not context.dry_run:
                with ignoring(Denied, Full, doing=f"taking a lease on {checkpoint.id}"):
                    lease.enter_context(tier.leased(checkpoint.id, "read"))
            if _survives_deleters(tier, checkpoint.id):
                yield
                return
    raise NotFound(f"{checkpoint.id} has just been deleted")


def _survives_deleters(tier: Tier, id: str) -> bool:
    """Waits until no process is deleting the copy, and returns whether it is still there."""
    deadline = time.monotonic() + _DELETER_TIMEOUT
    tier.wait_for_leases(id, lambda lease: lease.purpose == "delete", deadline)
    if time.monotonic() >= deadline:
        raise Refused(f'another process is about to delete {id} from tier "{tier.name}"; try again')
    return tier.has(id)
