"""One job's place in its run: its generation, its line, and whether another has taken over."""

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
from tierctl.tiers.inventory import Inventory
from tierctl.tiers.layout import Generation, Position
from tierctl.tiers.residency import ResidencyViolation
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.log import log
from tierctl.tiers.util.threads import spawn

_GLANCE_TIMEOUT = 0.05
"""How long, in seconds, a save waits for a tier to say whether the job has been replaced."""


class GenerationGuard:
    """Only rank 0 has one."""

    def __init__(self, run: Cluster, ranks: RankGroup) -> None:
        self._crew: dict[str, Any] = (
            {"ranks": ranks.size, "nodes": tuple(ranks.node_names)} if ranks.size > 1 else {}
        )
        self.start: Start | None = None
        """None until the first seal after opening or restoring."""
        self.previous: Manifest | None = None
        """The checkpoint that the generation goes on from. It is set together with `start`."""
        self._run = run
        self._restored: Manifest | None = None
        self._restored_as_latest = False
        self._unlisted_at_restore: tuple[str, ...] = ()
        self._sequence = 0
        self._began = datetime.now(timezone.utc)
        self._seen = self._seen_at_restore = self._list_tiers()
        for listing in self._seen.listings.values():
            if isinstance(listing.error, ResidencyViolation):
                raise PolicyError(str(listing.error))
        refuse_during_drill(run.policy.run, self._seen.listings)
        run.locations.check(self._seen.listings, also_empty=True)
        warn_of_changed_rules(run, self._seen)
        self._first = next(iter(run.tiers.values()))
        self._glance: Future[None] | None = None
        self._was_quick = True

    def restored(self, choice: Choice | None, *, as_latest: bool) -> None:
        """Has the next save begin a generation from that checkpoint. `choice` is None for another run's."""
        self.start, self._restored, self._restored_as_latest = None, None, as_latest
        if choice:
            self._restored, self._unlisted_at_restore = choice.checkpoint, choice.unlisted
            self._seen = self._seen_at_restore = choice.inventory
        self._began = datetime.now(timezone.utc)

    def admit(self, step: int) -> None:
        """Raises if this job must not save that step. Never waits for slow storage."""
        if self.start is None:
            self._refuse_to_overwrite(step)
            if self._restored:
                self._glance_at(self._run.home)
        else:
            # A rival on this node leaves its mark there. The mover tells of the others.
            self._glance_at(self._first)
        self._raise_if_replaced()

    def take_leftovers(self) -> Leftovers:
        """After `next_position`. They matter only at a generation's start."""
        return self._run.leftovers(self._seen) if self._sequence == 1 else Leftovers([], [], [])

    def next_position(self, step: int) -> tuple[Start, Position]:
        """On the thread that seals. The first call takes a generation, whose mark the caller must write."""
        if self.start is None:
            before, self._seen = self._seen, self._list_tiers()
            home = self._run.home.name
            following = (
                Generation.just_after if before[home].error and self._seen[home].error else Generation.after
            )
            for outage in self._run.outages(self._seen):
                log.warning("%s; saving goes on without knowing what it holds", outage)
            for tier, listing in self._seen.listings.items():
                if listing.error:
                    self._seen = self._seen.having(tier, before[tier])
            self._refuse_to_overwrite(step)
            self._raise_if_replaced()
            lineage = Lineage(self._seen)
            self._sequence, self.previous = 0, self._restored or lineage.latest
            self.start = Start(
                generation=following(lineage.highest),
                line=line_through(self._restored) if self._restored else lineage.continuation(),
                by="job",
                process=this_process(),
                node=node_name(),
                began=self._began,
                previous_save=lineage.latest.time if lineage.latest else None,
                **self._crew,
                **self._knowledge(),
            )
        self._sequence += 1
        return self.start, Position(self.start.generation, self._sequence)

    def _list_tiers(self) -> Inventory:
        return self._run.list_tiers(LISTING_TIMEOUT, nightly_timeout=LISTING_TIMEOUT)

    def _knowledge(self) -> dict[str, Any]:
        """The fields of the start mark that say what this job could see when it chose its line."""
        if not self._restored:
            return {"unlisted": self._run.unlisted(self._seen)}
        named = not self._restored_as_latest
        passed = Lineage(self._seen_at_restore).passed(self._restored, named=named)
        return {"unlisted": self._unlisted_at_restore, "passed": passed or None, "named": named or None}

    def _refuse_to_overwrite(self, step: int) -> None:
        self._seen.require_known_marks()
        if self._restored:
            self._refuse_to_abandon_the_unseen(self._restored)
            return
        lineage = Lineage(self._seen)
        unreadable = (
            layout.parse_id(id) for listing in self._seen.listings.values() for id in listing.unreadable
        )
        steps = [number for number, position in unreadable if lineage.on_line(position)]
        steps += [lineage.latest.step] if lineage.latest else []
        if steps and step <= max(steps):
            raise Refused(
                f'the run "{self._run.policy.run}" is already at step {max(steps)}, and this job would save '
                f"step {step} without having restored. To resume, call ckpt.restore(state) first. To go "
                'back, call ckpt.restore(state, checkpoint=STEP) or run "tierctl rollback STEP". To start '
                'afresh, give the policy another "run"'
            )

    def _refuse_to_abandon_the_unseen(self, restored: Manifest) -> None:
        """What was taken for the latest during an outage may prove not to have been."""
        then = self._seen_at_restore
        latest = Lineage(self._seen).latest_healthy if self._restored_as_latest else None
        if not latest or latest.position <= restored.position or latest.id in then.checkpoints:
            return
        for tier in self._seen.sources(latest.id):
            if then[tier].error:
                raise Refused(
                    f'this job restored step {restored.step} while tier "{tier}" was unreachable, and that '
                    f"tier turns out to have step {latest.step}, which a save would abandon. To go on from "
                    f"it, restart or call restore again; to give it up, restore checkpoint={restored.step}"
                )

    def _raise_if_replaced(self) -> None:
        starts = [mark for mark in list(self._run.known_marks.values()) if isinstance(mark, Start)]
        if self.start:
            rivals = [start for start in starts if start.generation > self.start.generation]
        elif self._restored and (highest := Lineage(self._seen_at_restore).highest):
            # Going on from what was restored would undo a rollback that has come since.
            later = (start for start in starts if start.generation > highest)
            rivals = [s for s in later if s.by == "rollback" and s.line != line_through(self._restored)]
        else:
            rivals = []
        if rivals:
            rival = rivals[0]
            raise replaced(
                self._run, "a rollback" if rival.by == "rollback" else f"another {rival.by} on {rival.node}"
            )

    def _glance_at(self, tier: Tier) -> None:
        glance = partial(learn_new_starts, tier, self._run.known_marks)
        if tier.driver.in_memory:
            glance()
        elif self._glance is None or self._glance.done():
            self._glance = spawn(glance)
            self._was_quick = bool(wait([self._glance], _GLANCE_TIMEOUT if self._was_quick else 0).done)
