"""Adds the marks that people set: pins, annotations and rollbacks."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from tierctl.engine.operations.context import CommandContext
from tierctl.engine.storage.journal import Event
from tierctl.errors import Denied, Full, NotFound, Refused
from tierctl.policies.config.fields import suggest
from tierctl.policies.planning.actions import CopyMarks, applied
from tierctl.policies.planning.lineage import Lineage, line_through, passed_by
from tierctl.policies.planning.succession import unfinished_job
from tierctl.tiers.format.leases import node_name
from tierctl.tiers.format.manifest import Manifest, Metrics
from tierctl.tiers.format.marks import Annotation, Pin, Start, Unpin, check_label
from tierctl.tiers.layout import Generation
from tierctl.tiers.tier import Tier

_DELETER_TIMEOUT = 60.0


def pin(operator: CommandContext, checkpoint: Manifest, label: str) -> None:
    """A label is never moved, since that would let the checkpoint behind it expire."""
    check_label(label)
    labelled = {pin.checkpoint for pin in operator.inventory.marks.pins if pin.label == label}
    if checkpoint.id in labelled:
        return
    if labelled:
        raise Refused(f'the label "{label}" is on {max(labelled)} already; choose another, or unpin it first')
    with _secured(operator, checkpoint):
        event = Event(action="pin", checkpoint=checkpoint.id, reason=label)
        operator.add_marks([Pin(checkpoint=checkpoint.id, label=label)], event)


def unpin(operator: CommandContext, label: str, only: str | None = None) -> None:
    """`only` is an id, since a label can be on two forms of one step, and on one that has no copy left."""
    operator.require_home()
    pins = operator.inventory.marks.pins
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
        operator.add_marks(
            [Unpin(pin=pin.token)], Event(action="unpin", checkpoint=pin.checkpoint, reason=label)
        )


def annotate(operator: CommandContext, checkpoint: Manifest, metrics: Metrics) -> None:
    earlier = (note for note in operator.inventory.marks.of(Annotation) if note.checkpoint == checkpoint.id)
    revision = 1 + max((note.revision for note in earlier), default=0)
    reason = " ".join(f"{name}={value}" for name, value in metrics.items())
    with _secured(operator, checkpoint):  # The new value may make it the best.
        operator.add_marks(
            [Annotation(checkpoint=checkpoint.id, metrics=metrics, revision=revision)],
            Event(action="annotate", checkpoint=checkpoint.id, reason=reason),
        )


def abandoned_by_rollback(operator: CommandContext, checkpoint: Manifest) -> list[Manifest]:
    """The live and the unseen checkpoints that it would leave to the keep rules, oldest first."""
    mark = CopyMarks((_rollback_mark(operator, checkpoint),), operator.run.home.name)
    then = Lineage(applied(operator.inventory, [mark])).live
    now = Lineage(operator.inventory)
    kept = now.live | {id: other for id, other in now.unseen.items() if not now.is_unrelated(other)}
    return [other for id, other in operator.inventory.checkpoints.items() if id in kept and id not in then]


def unseen_beside_job(operator: CommandContext) -> list[Manifest]:
    """The unseen checkpoints, if the job that went on may still run and so must not be replaced."""
    lineage = Lineage(operator.inventory)
    is_training = unfinished_job(operator.inventory) and lineage.latest and not lineage.latest.diverged
    return list(lineage.unseen.values()) if is_training else []


def give_up(operator: CommandContext, unseen: list[Manifest]) -> None:
    """Leaves them to the keep rules without beginning a generation."""
    for checkpoint in unseen:
        operator.add_marks(
            [Annotation(checkpoint=checkpoint.id, metrics={}, revision=0, given_up=True)],
            Event(action="annotate", checkpoint=checkpoint.id, reason="left to the keep rules"),
        )


def rollback(operator: CommandContext, checkpoint: Manifest) -> None:
    """Deletes nothing. Even to the latest in sight it is no idle act: a node may hold later ones."""
    operator.require_home()
    abandoned = len(abandoned_by_rollback(operator, checkpoint))
    event = Event(action="rollback", checkpoint=checkpoint.id, reason=f"{abandoned} abandoned")
    with _secured(operator, checkpoint):
        operator.add_marks([_rollback_mark(operator, checkpoint)], event)
    if operator.dry_run:
        return
    operator.refresh_marks()
    latest = Lineage(operator.inventory).latest
    if latest is None or latest.id != checkpoint.id:
        raise Refused('another job or rollback came first, so this one does not count; see "tierctl ls"')


def _rollback_mark(operator: CommandContext, checkpoint: Manifest) -> Start:
    """It gives up all other checkpoints, except those that a shared tier's outage hides from it."""
    run, inventory, line = operator.run, operator.inventory, line_through(checkpoint)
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
def _secured(operator: CommandContext, checkpoint: Manifest) -> Iterator[None]:
    """Leases the lowest copy, so that a deleter has either finished or will see the new mark."""
    operator.require_home()
    for tier in reversed(operator.run.sources(operator.inventory, checkpoint)):
        with ExitStack() as lease:
            if not operator.dry_run:
                with suppress(Denied, Full):
                    lease.enter_context(tier.leased(checkpoint.id, "read"))
            if _outlasts_deleters(tier, checkpoint.id):
                yield
                return
    raise NotFound(f"{checkpoint.id} has just been deleted")


def _outlasts_deleters(tier: Tier, id: str) -> bool:
    deadline = time.monotonic() + _DELETER_TIMEOUT
    tier.wait_for_leases(id, lambda lease: lease.purpose == "delete", deadline)
    if time.monotonic() >= deadline:
        raise Refused(f'another process is about to delete {id} from tier "{tier.name}"; try again')
    return tier.has(id)
