"""Makes an earlier checkpoint the latest, or abandons the checkpoints that a running job could not see."""

from tierctl.engine.operations.components import all_checkpoints, lineage_with_weights
from tierctl.engine.operations.context import CommandContext
from tierctl.engine.operations.marks import protected
from tierctl.engine.storage.journal import Event
from tierctl.engine.storage.weights_only import only_weights_left
from tierctl.errors import Refused
from tierctl.policies.planning.actions import CopyMarks, applied
from tierctl.policies.planning.generations import unfinished_job
from tierctl.policies.planning.lineage import Lineage, Name, is_latest, line_through, passed_by
from tierctl.tiers.format.leases import node_name
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.format.marks import Annotation, Start
from tierctl.tiers.layout import Generation
from tierctl.tiers.util.log import log


class Rollback:
    """A rollback to a named checkpoint. Nothing changes until `perform`, so that a command can ask first."""

    def __init__(self, context: CommandContext, name: Name) -> None:
        self._context = context
        self.checkpoint = context.find(name, or_weights=True)
        if self.checkpoint.is_weights_only:
            left = only_weights_left(
                self.checkpoint, context.inventory.with_weights.holders(self.checkpoint.id)
            )
            raise Refused(f"a job cannot resume from step {self.checkpoint.step}, since {left}")
        for outage in context.run.outages(context.inventory):
            log.warning("%s", outage)
        unseen = _unseen_while_training(context) if is_latest(name) else []
        self.stops_job = not unseen
        """False if it only abandons the checkpoints that a running job could not see."""
        self.abandoned = unseen or _abandoned_by_rollback(context, self.checkpoint)
        """The checkpoints that it abandons, oldest first."""

    def perform(self) -> None:
        if self.stops_job:
            _roll_back(self._context, self.checkpoint, len(self.abandoned))
        else:
            _abandon_unseen(self._context, self.abandoned)


def _abandoned_by_rollback(context: CommandContext, checkpoint: Manifest) -> list[Manifest]:
    """Returns the live and the unseen checkpoints that a rollback would abandon, oldest first."""
    mark = CopyMarks((_rollback_mark(context, checkpoint),), context.run.home.name)
    live_after = lineage_with_weights(context.run.policy, applied(context.inventory, [mark])).live
    now = lineage_with_weights(context.run.policy, context.inventory)
    kept = now.live | {id: other for id, other in now.unseen.items() if not now.is_unrelated(other)}
    abandoned = kept.keys() - live_after.keys()
    return [other for other in all_checkpoints(context.inventory) if other.checkpoint_id in abandoned]


def _unseen_while_training(context: CommandContext) -> list[Manifest]:
    """Returns the unseen checkpoints, if a job may still be running and its latest has not diverged."""
    lineage = Lineage(context.inventory)
    is_training = unfinished_job(context.inventory) and lineage.latest and not lineage.latest.diverged
    return list(lineage.unseen.values()) if is_training else []


def _abandon_unseen(context: CommandContext, unseen: list[Manifest]) -> None:
    """Lets the keep rules delete these unseen checkpoints. Unlike a rollback, it begins no generation."""
    for checkpoint in unseen:
        mark = Annotation(checkpoint=checkpoint.id, metrics={}, revision=0, given_up=True)
        event = Event(action="annotate", checkpoint=checkpoint.id, reason="left to the keep rules")
        context.add_marks([mark], event)


def _roll_back(context: CommandContext, checkpoint: Manifest, abandoned: int) -> None:
    """Makes the checkpoint the latest, and deletes nothing.

    It writes its mark even for the latest visible checkpoint, because another node may hold later ones.
    """
    context.require_home()
    event = Event(action="rollback", checkpoint=checkpoint.id, reason=f"checkpoints abandoned: {abandoned}")
    with protected(context, checkpoint):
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
        passed=passed_by(line, (other.position for other in all_checkpoints(inventory))) or None,
        named=True,
    )
