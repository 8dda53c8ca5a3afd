"""Gives a job its generation, and stops its saves once another job or a rollback has taken over the run."""

from concurrent.futures import Future, wait
from datetime import datetime, timezone
from functools import partial
from typing import Any

from tierctl.engine.distributed.group import RankGroup
from tierctl.engine.distributed.inventory import Choice, Cluster, Leftovers
from tierctl.engine.mover.client import replaced
from tierctl.engine.mover.keep_warnings import warn_of_changed_rules
from tierctl.engine.storage.drill_lease import refuse_during_drill
from tierctl.engine.storage.new_marks import learn_new_starts
from tierctl.engine.storage.run import LISTING_TIMEOUT
from tierctl.errors import PolicyError, Refused
from tierctl.policies.planning.lineage import Lineage, line_through
from tierctl.tiers import layout
from tierctl.tiers.format.leases import node_name, this_process
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.format.marks import Start
from tierctl.tiers.format.run_marks import RunMarks
from tierctl.tiers.inventory import Inventory
from tierctl.tiers.layout import Generation, Position
from tierctl.tiers.residency import ResidencyViolation
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.log import log
from tierctl.tiers.util.threads import spawn

_POLL_TIMEOUT = 0.05
"""How long, in seconds, a save waits for the start marks of a tier that is not in memory."""


class GenerationGuard:
    """Numbers a job's checkpoints, and refuses the saves that would displace other work. Only rank 0 has one.

    The generation is a fencing token. The first commit after opening or restoring takes one that is higher
    than any in the run, and the job is replaced as soon as a higher one appears.
    """

    def __init__(self, run: Cluster, group: RankGroup) -> None:
        self.previous: Manifest | None = None
        """The checkpoint from which the generation continues. It is set when the generation starts."""
        self._start: Start | None = None
        """The generation's start mark. It is None until the first commit after opening or restoring."""
        self._run = run
        self._group = group
        self._restored: Choice | None = None
        """The checkpoint of this run that the job has restored, and the listings at that time."""
        self._restored_as_latest = False
        self._source: str | None = None
        self._sequence = 0
        self._began = datetime.now(timezone.utc)
        self._inventory = self._list_tiers()
        for listing in self._inventory.listings.values():
            if isinstance(listing.error, ResidencyViolation):
                raise PolicyError(str(listing.error))
        refuse_during_drill(run.policy.run, self._inventory.listings)
        run.locations.check(self._inventory.listings, also_empty=True)
        warn_of_changed_rules(run, self._inventory)
        self._polling: Future[None] | None = None
        self._last_poll_was_quick = True

    def restored(self, choice: Choice | None, *, as_latest: bool, source: str | None = None) -> None:
        """Makes the next save start a new generation from the restored checkpoint.

        `choice` is None if that checkpoint is not this run's. `source` then describes it.
        """
        self._start = None
        self._restored = choice
        self._restored_as_latest = as_latest
        self._source = source
        if choice:
            self._inventory = choice.inventory
        self._began = datetime.now(timezone.utc)

    def check_save(self, step: int) -> None:
        """Raises if this job must not save that step. It never waits for slow storage."""
        if self._start is None:
            self._refuse_to_overwrite(step)
            if self._restored:
                self._poll(self._run.home)
        else:
            # A competing job on this node writes its mark to the first tier. The mover reports other jobs.
            self._poll(next(iter(self._run.tiers.values())))
        self._raise_if_replaced()

    def leftovers(self) -> Leftovers:
        """What earlier jobs left on the nodes, if `next_position` has just started a generation."""
        return self._run.leftovers(self._inventory) if self._sequence == 1 else Leftovers([], [], [])

    def next_position(self, step: int) -> tuple[Start, Position]:
        """Numbers a checkpoint, on the commit thread. The caller must store the start mark with it."""
        if self._start is None:
            self._start = self._start_generation(step)
            self._sequence = 0
        self._sequence += 1
        return self._start, Position(self._start.generation, self._sequence)

    def _start_generation(self, step: int) -> Start:
        """Lists the tiers again, repeats the checks of `check_save`, and makes the start mark."""
        before, self._inventory = self._inventory, self._list_tiers()
        home = self._run.home.name
        home_never_answered = before[home].error and self._inventory[home].error
        for outage in self._run.outages(self._inventory):
            log.warning("%s; saving continues without knowing what it holds", outage)
        for tier, listing in self._inventory.listings.items():
            if listing.error:
                self._inventory = self._inventory.with_listing(tier, before[tier])
        self._refuse_to_overwrite(step)
        self._raise_if_replaced()
        lineage = Lineage(self._inventory)
        self.previous = self._restored.checkpoint if self._restored else lineage.latest
        next_generation = Generation.just_after if home_never_answered else Generation.after
        return Start(
            generation=next_generation(lineage.highest),
            line=line_through(self._restored.checkpoint) if self._restored else lineage.continuation(),
            by="job",
            process=this_process(),
            node=node_name(),
            began=self._began,
            previous_save=lineage.latest.time if lineage.latest else None,
            **self._optional_fields(),
        )

    def _optional_fields(self) -> dict[str, Any]:
        """The start mark's fields that describe the job's ranks, and what the job saw when it started."""
        group = self._group
        fields = {"ranks": group.size, "nodes": tuple(group.node_names)} if group.size > 1 else {}
        if not self._restored:
            return dict(fields, unlisted=self._run.unlisted(self._inventory), source=self._source)
        named = not self._restored_as_latest
        passed = Lineage(self._restored.inventory).passed(self._restored.checkpoint, named=named)
        return dict(fields, unlisted=self._restored.unlisted, passed=passed or None, named=named or None)

    def _list_tiers(self) -> Inventory:
        return self._run.list_tiers(LISTING_TIMEOUT, nightly_timeout=LISTING_TIMEOUT)

    def _refuse_to_overwrite(self, step: int) -> None:
        """Raises if a generation that starts with this step would displace checkpoints by accident."""
        self._inventory.require_known_marks()
        if self._restored:
            self._refuse_to_abandon_later_work(self._restored.checkpoint, self._restored.inventory)
            return
        lineage = Lineage(self._inventory)
        listings = self._inventory.listings.values()
        unreadable = (layout.parse_id(id) for listing in listings for id in listing.unreadable)
        steps = [number for number, position in unreadable if lineage.on_line(position)]
        steps += [lineage.latest.step] if lineage.latest else []
        if steps and step <= max(steps):
            raise Refused(
                f'the run "{self._run.policy.run}" is already at step {max(steps)}, and this job would save '
                f"step {step} without having restored. To resume, call ckpt.restore(state) first. To go "
                'back, call ckpt.restore(state, checkpoint=STEP) or run "tierctl rollback STEP". To start '
                'afresh, give the policy another "run"'
            )

    def _refuse_to_abandon_later_work(self, restored: Manifest, at_restore: Inventory) -> None:
        """Raises if a tier that was down during the restore of "latest" has a later checkpoint."""
        latest = Lineage(self._inventory).latest_healthy if self._restored_as_latest else None
        if not latest or latest.position <= restored.position or latest.id in at_restore.checkpoints:
            return
        for tier in self._inventory.sources(latest.id):
            if at_restore[tier].error:
                raise Refused(
                    f'this job restored step {restored.step} while tier "{tier}" was unreachable, and that '
                    f"tier turns out to have step {latest.step}, which a save would abandon. To go on from "
                    f"it, restart or call restore again; to give it up, restore checkpoint={restored.step}"
                )

    def _raise_if_replaced(self) -> None:
        marks = RunMarks(list(self._run.known_marks.values()))
        if self._start:
            starts = marks.starts_since(self._start.generation)
            newer = [start for start in starts if start.generation > self._start.generation]
        elif self._restored and (highest := Lineage(self._restored.inventory).highest):
            # A save would undo a rollback that has happened since the restore.
            line, starts = line_through(self._restored.checkpoint), marks.starts_since(highest)
            newer = [s for s in starts if s.by == "rollback" and s.generation > highest and s.line != line]
        else:
            return
        if newer:
            by, node = newer[0].by, newer[0].node
            raise replaced(self._run, "a rollback" if by == "rollback" else f"another {by} on {node}")

    def _poll(self, tier: Tier) -> None:
        """Looks for new start marks. After one slow answer, later saves do not wait for the tier."""
        poll = partial(learn_new_starts, tier, self._run.known_marks)
        if tier.driver.in_memory:
            poll()
        elif self._polling is None or self._polling.done():
            self._polling = spawn(poll)
            timeout = _POLL_TIMEOUT if self._last_poll_was_quick else 0
            self._last_poll_was_quick = bool(wait([self._polling], timeout).done)
