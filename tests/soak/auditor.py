"""Holds tierctl to its promises between faults. Only a fault may take a checkpoint's last good copy."""

from soak.census import Place, recoverable
from soak.cluster import MILESTONE
from soak.trainer import PIN_EVERY, score_of


class Auditor:
    def __init__(self):
        self.copies = []
        self.kept = set()
        """The steps that the policy keeps for good, and of which an undamaged copy has been seen."""
        self.unseen = {}
        """The checkpoints that an outage hid from a job, each with the older one that the job went on from.
        They must stay."""
        self.destroyed = 0
        """How many of those in `kept` have lost their last good copy to a fault."""
        self.broken = set()
        """The checkpoints of which the latest job could see that some part was gone, and so must delete."""
        self._abandoned, self._earlier = set(), {}
        self._resumable = None
        """For a job that has not restored yet: what has been within its reach ever since it started."""
        self._hidden = {}
        """For such a job: what has been whole all that time, whether within its reach or not."""

    def review(self, copies, outages):
        """No fault has destroyed anything since the last look. `outages` are those in force meanwhile."""
        steps, newest = self._steps(copies), max(self._steps(self.copies), default=0)
        lost = {step for step in self.kept - steps if _is_for_good(step) or not self._is_beaten(step, copies)}
        lost |= {newest} if max(steps, default=0) < newest else set()
        lost |= {
            copy.step for copy in self.copies if copy.id in self.unseen.keys() - recoverable(copies).keys()
        }
        for step in lost:
            raise AssertionError(
                f"step {step} is lost. It had {self._of(step)}, and has {self._of(step, copies)}"
            )
        archived = [copy.id for copy in copies if copy.is_diverged and copy.place == Place("archive")]
        assert not archived, f"the archive has taken {archived}, which diverged"
        self._take(copies, outages)

    def accept(self, copies, outages):
        """Whatever is gone now, a fault has taken."""
        for step in self.kept - self._steps(copies):
            self.destroyed += 1
            print(f"the fault took the last good copy of step {step}: {self._of(step)}")
        self.unseen = {id: self.unseen[id] for id in self.unseen.keys() & recoverable(copies).keys()}
        self._take(copies, outages)

    def job_starts(self, outages):
        self._resumable, self._hidden = self._in_reach(self.copies, outages), self._live(self.copies)
        self._earlier = {copy.id: copy.step for copy in self.copies}
        doubtful = {c.id for c in self.copies if c.is_damaged or c.is_diverged or not c.place.node}
        self.broken = self._earlier.keys() - recoverable(self.copies).keys() - doubtful
        self._spare_the_hidden(outages)

    def job_restored(self, step, restored, tier):
        """Right after a look."""
        newest = max(self._resumable.values(), default=0)
        assert step >= newest, f"the job restored step {step}, though there is {self._of(newest)}"
        passed = {id for id, other in self._hidden.items() if other > step}
        shared = passed & recoverable(copy for copy in self.copies if copy.place == Place("lustre")).keys()
        assert tier != "archive" or not shared, (
            f"the job restored step {step} from the archive, before {shared}"
        )
        self._resumable = None
        if older := self.unseen.get(restored):  # The job that passed it over has left no trace.
            self.unseen = {id: other for id, other in self.unseen.items() if other != older}
        self.unseen |= dict.fromkeys(passed, restored)
        self._abandoned |= {id for id, other in self._earlier.items() if other > step}
        self.kept = {kept for kept in self.kept if kept <= step}

    @property
    def awaits_restore(self):
        return self._resumable is not None

    def _take(self, copies, outages):
        self.copies, steps = copies, self._steps(copies)
        best = min(steps, key=score_of, default=None)
        self.kept = {step for step in steps if _is_for_good(step) or step == best}
        if self._resumable is not None:
            still, whole = self._in_reach(copies, outages), self._live(copies)
            self._resumable = {id: step for id, step in self._resumable.items() if id in still}
            self._hidden = {id: step for id, step in self._hidden.items() if id in whole}
            self._spare_the_hidden(outages)

    def _spare_the_hidden(self, outages):
        if any(outage.hides(Place("nvme")) for outage in outages):
            self.broken = set()

    def _live(self, copies):
        return {id: step for id, step in recoverable(copies).items() if id not in self._abandoned}

    def _steps(self, copies):
        return set(self._live(copies).values())

    def _in_reach(self, copies, outages):
        return self._live(copy for copy in copies if not any(outage.hides(copy.place) for outage in outages))

    def _is_beaten(self, step, copies):
        healthy = (copy for copy in [*copies, *self.copies] if not copy.is_diverged)
        return any(score_of(copy.step) < score_of(step) for copy in healthy)

    def _of(self, step, copies=None):
        found = (copy for copy in (self.copies if copies is None else copies) if copy.step == step)
        return [
            f"{c.id} on {c.place}: parts {sorted(c.good_parts)}{' damaged' * c.is_damaged}" for c in found
        ]


def _is_for_good(step):
    return step % MILESTONE == 0 or step % PIN_EVERY == 0
