"""Adds the marks that users set: pins and annotations."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from tierctl.engine.operations.context import CommandContext
from tierctl.engine.storage.journal import Event
from tierctl.errors import Denied, Full, NotFound, Refused
from tierctl.policies.config.fields import suggest
from tierctl.tiers.format.manifest import Manifest, Metrics
from tierctl.tiers.format.marks import Annotation, Pin, Unpin, check_label
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.log import ignoring

_DELETER_TIMEOUT = 60.0


def pin(context: CommandContext, checkpoint: Manifest, label: str) -> None:
    """Pins the checkpoint. A label in use is refused, since moving it would unpin another checkpoint."""
    check_label(label)
    labelled = {pin.checkpoint for pin in context.inventory.marks.pins if pin.label == label}
    if checkpoint.checkpoint_id in labelled:
        return
    if labelled:
        raise Refused(f'the label "{label}" is on {max(labelled)} already; choose another, or unpin it first')
    with protected(context, checkpoint):
        event = Event(action="pin", checkpoint=checkpoint.checkpoint_id, reason=label)
        weights_only = checkpoint.is_weights_only or None
        mark = Pin(checkpoint=checkpoint.checkpoint_id, label=label, weights_only=weights_only)
        context.add_marks([mark], event)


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
    id = checkpoint.checkpoint_id
    earlier = (note for note in context.inventory.marks.of(Annotation) if note.checkpoint == id)
    revision = 1 + max((note.revision for note in earlier), default=0)
    reason = " ".join(f"{name}={value}" for name, value in metrics.items())
    mark = Annotation(checkpoint=id, metrics=metrics, revision=revision)
    with protected(context, checkpoint):  # The new value may make it the best, which must not be deleted.
        context.add_marks([mark], Event(action="annotate", checkpoint=id, reason=reason))


@contextmanager
def protected(context: CommandContext, checkpoint: Manifest) -> Iterator[None]:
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
