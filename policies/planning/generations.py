"""Queries on a run's generations: which is the newest, how its job ended, and which one an import joins."""

from tierctl.errors import Refused
from tierctl.policies.config.schema import Policy, TierPolicy
from tierctl.policies.planning.lineage import Lineage
from tierctl.tiers import layout
from tierctl.tiers.format.leases import is_running
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.format.marks import Finish, Imported, Start
from tierctl.tiers.inventory import Inventory
from tierctl.tiers.layout import Generation, Position


def newest_start(inventory: Inventory) -> Start | None:
    return inventory.marks.newest_start()


def finish_of(inventory: Inventory, start: Start) -> Finish | None:
    """The mark with which a generation ended. If `close` wrote a second mark, returns that."""
    ends = [
        end for end in inventory.marks.finishes_since(start.generation) if end.generation == start.generation
    ]
    return max(ends, key=lambda end: (end.outcome == "failed", bool(end.drained)), default=None)


def unfinished_job(inventory: Inventory) -> Start | None:
    """The start of the newest generation, if that is a job that is still running or has crashed."""
    start = newest_start(inventory)
    return start if start and start.by == "job" and not finish_of(inventory, start) else None


def durability_warning(policy: Policy, inventory: Inventory, restored: Manifest) -> str | None:
    """A warning if the latest checkpoint has not reached the safest tier that training fills.

    That happens when the previous job failed to close and this one saves nothing, so that no mover starts.
    """

    def safety(tier: TierPolicy) -> int:
        return (not tier.is_memory) + (not tier.per_node)

    job = unfinished_job(inventory)
    if restored != Lineage(inventory).latest_healthy or (job and is_running(job.process or "")):
        return None
    lowest = max(map(policy.tier, inventory.holders(restored.id)), key=safety)
    where = "each of its nodes" if restored.id in inventory.shares else "this node"
    filled = (t for t in policy.tiers if t.promote == "auto" and not inventory[t.name].error)
    if tier := next((tier for tier in filled if safety(tier) > safety(lowest)), None):
        return (
            f'step {restored.step} is no further down than tier "{lowest.name}", and this job saved nothing; '
            f'run "tierctl promote {restored.step} --to {tier.name}" on {where}'
        )
    return None


def place_import(inventory: Inventory, step: int, earlier_id: str | None) -> tuple[Start, Position]:
    """Chooses the generation, which may be a new one, and the position in it for an imported folder.

    Within a generation of imports the sequence follows the step, so a folder that comes late still sorts
    among the others. An id is reused only for the same bytes, as `earlier_id`.
    """
    lineage = Lineage(inventory)
    starts = {start.generation: start for start in inventory.marks.of(Start) if start.by == "import"}
    if earlier_id and (position := layout.parse_id(earlier_id)[1]).generation in starts:
        return starts[position.generation], position

    taken = {*inventory.checkpoints, *(mark.checkpoint for mark in inventory.marks.of(Imported))}
    taken |= {id for listing in inventory.listings.values() for id in listing.unreadable}
    for generation in sorted(starts, reverse=True):
        position = Position(generation, step + 1)
        in_order = all((c.step <= step) == (c.position < position) for c in lineage.live.values())
        if in_order and lineage.on_line(position) and layout.checkpoint_id(step, position) not in taken:
            return starts[generation], position

    if lineage.latest and step < lineage.latest.step:
        raise Refused(
            f"the run is at step {lineage.latest.step} already, and this is a new step {step}. If training "
            'went back, run "tierctl rollback STEP" with the step that it went back to; if this is another '
            'training, give its policy another "run"'
        )
    start = Start(generation=Generation.after(lineage.highest), line=lineage.continuation(), by="import")
    return start, Position(start.generation, step + 1)
