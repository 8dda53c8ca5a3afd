"""Checks tierctl's promises between faults. Only a fault may destroy a checkpoint's last good copy."""

from soak.cluster import MILESTONE
from soak.scanner import Location, recoverable
from soak.trainer import PIN_EVERY, score_of


class Auditor:
    """Compares each scan of the tiers with the previous one, and checks what each job restores."""

    def __init__(self):
        self.copies = []
        self.kept = set()
        """The steps that the policy keeps forever, and of which an undamaged copy has been seen."""
        self.unseen = {}
        """Maps each checkpoint that an outage hid from a job to the older one from which the job resumed.
        tierctl must not delete the hidden ones."""
        self.destroyed = 0
        """How many of those in `kept` have lost their last good copy to a fault."""
        self.broken = set()
        """The checkpoints that the latest job must delete, because it could see that a part was lost."""
        self._abandoned = set()
        self._steps_before_job = {}
        self._resumable = None
        """Until a job has restored: the checkpoints that it could reach at every scan since its start."""
        self._intact = {}
        """Until a job has restored: the checkpoints that were intact at every scan, reachable or not."""

    def review(self, copies, outages):
        """Fails if tierctl has lost a checkpoint that it must keep.

        Call it only if no fault has destroyed anything since the previous scan. `outages` are those that were
        in force in between.
        """
        steps = self._steps(copies)
        newest = max(self._steps(self.copies), default=0)
        lost = {
            step
            for step in self.kept - steps
            if _is_kept_forever(step) or not self._has_better_score(step, copies)
        }
        lost |= {newest} if max(steps, default=0) < newest else set()
        lost |= {
            copy.step for copy in self.copies if copy.id in self.unseen.keys() - recoverable(copies).keys()
        }
        for step in lost:
            raise AssertionError(
                f"step {step} is lost. It had {self._describe(step)}, and has {self._describe(step, copies)}"
            )
        archived = [copy.id for copy in copies if copy.is_diverged and copy.location == Location("archive")]
        assert not archived, f"the archive has taken {archived}, which diverged"
        self._remember(copies, outages)

    def accept_losses(self, copies, outages):
        """Takes the scan that follows a fault. What is missing from it counts as destroyed by the fault."""
        for step in self.kept - self._steps(copies):
            self.destroyed += 1
            print(f"the fault took the last good copy of step {step}: {self._describe(step)}")
        self.unseen = {id: self.unseen[id] for id in self.unseen.keys() & recoverable(copies).keys()}
        self._remember(copies, outages)

    def job_starts(self, outages):
        """Notes the checkpoints from which the new job could resume."""
        self._resumable = self._reachable(self.copies, outages)
        self._intact = self._live(self.copies)
        self._steps_before_job = {copy.id: copy.step for copy in self.copies}
        doubtful = {c.id for c in self.copies if c.is_damaged or c.is_diverged or not c.location.node}
        self.broken = self._steps_before_job.keys() - recoverable(self.copies).keys() - doubtful
        self._clear_broken_if_nodes_are_hidden(outages)

    def job_restored(self, step, restored, tier):
        """Fails if the job passed over a newer checkpoint that it could reach. Call it right after a scan."""
        newest = max(self._resumable.values(), default=0)
        assert step >= newest, f"the job restored step {step}, though there is {self._describe(newest)}"
        skipped = {id for id, other in self._intact.items() if other > step}
        shared = (
            skipped & recoverable(copy for copy in self.copies if copy.location == Location("lustre")).keys()
        )
        assert tier != "archive" or not shared, (
            f"the job restored step {step} from the archive, before {shared}"
        )
        self._resumable = None
        if older := self.unseen.get(restored):  # The job that skipped it saved nothing.
            self.unseen = {id: other for id, other in self.unseen.items() if other != older}
        self.unseen |= dict.fromkeys(skipped, restored)
        self._abandoned |= {id for id, other in self._steps_before_job.items() if other > step}
        self.kept = {kept for kept in self.kept if kept <= step}

    @property
    def awaits_restore(self):
        return self._resumable is not None

    def _remember(self, copies, outages):
        self.copies = copies
        steps = self._steps(copies)
        best = min(steps, key=score_of, default=None)
        self.kept = {step for step in steps if _is_kept_forever(step) or step == best}
        if self._resumable is not None:
            reachable, intact = self._reachable(copies, outages), self._live(copies)
            self._resumable = {id: step for id, step in self._resumable.items() if id in reachable}
            self._intact = {id: step for id, step in self._intact.items() if id in intact}
            self._clear_broken_if_nodes_are_hidden(outages)

    def _clear_broken_if_nodes_are_hidden(self, outages):
        if any(outage.hides(Location("nvme")) for outage in outages):
            self.broken = set()

    def _live(self, copies):
        """Maps the id of each recoverable checkpoint on the live line to its step."""
        return {id: step for id, step in recoverable(copies).items() if id not in self._abandoned}

    def _steps(self, copies):
        return set(self._live(copies).values())

    def _reachable(self, copies, outages):
        return self._live(
            copy for copy in copies if not any(outage.hides(copy.location) for outage in outages)
        )

    def _has_better_score(self, step, copies):
        healthy = (copy for copy in [*copies, *self.copies] if not copy.is_diverged)
        return any(score_of(copy.step) < score_of(step) for copy in healthy)

    def _describe(self, step, copies=None):
        """Describes each copy of that step, for a failure message."""
        found = (copy for copy in (self.copies if copies is None else copies) if copy.step == step)
        return [
            f"{c.id} on {c.location}: parts {sorted(c.good_parts)}{' damaged' * c.is_damaged}" for c in found
        ]


def _is_kept_forever(step):
    return step % MILESTONE == 0 or step % PIN_EVERY == 0
