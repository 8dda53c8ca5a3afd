"""Holds tierctl to its promises between faults, and tells its own losses from those of a fault."""

from collections import Counter

from soak.census import Place, recoverable
from soak.cluster import MILESTONE
from soak.trainer import PIN_EVERY, score_of


class Auditor:
    def __init__(self):
        self.copies = []
        self.kept = set()
        """The steps that the policy keeps for good, and of which an undamaged copy has been seen."""
        self.excused = Counter()
        self.broken = set()
        """The checkpoints of which the latest job could see that some part was gone, and so must delete."""
        self._abandoned, self._earlier = set(), {}
        self._resumable = None
        """For a job that has not restored yet: what has been within its reach ever since it started."""

    def review(self, copies, outages):
        """No fault has destroyed anything since the last look. `outages` are those in force meanwhile."""
        for step in self.kept - self._steps(copies):
            if step % MILESTONE == 0 or step % PIN_EVERY == 0 or not self._is_beaten(step, copies):
                excuse = self._excuse(step, outages)
                assert excuse, (
                    f"step {step} is lost. It had {self._of(step)}, and has {self._of(step, copies)}"
                )
                self._write_off(step, excuse)
        self._take(copies, outages)

    def accept(self, copies, outages):
        """Whatever is gone now, a fault has taken."""
        for step in self.kept - self._steps(copies):
            self._write_off(step, "a fault took its last good copy")
        self._take(copies, outages)

    def job_starts(self, outages):
        self._resumable = self._in_reach(self.copies, outages)
        self._earlier = {copy.id: copy.step for copy in self.copies}
        doubtful = {copy.id for copy in self.copies if copy.is_damaged or not copy.place.node}
        self.broken = self._earlier.keys() - recoverable(self.copies).keys() - doubtful
        self._spare_the_hidden(outages)

    def job_restored(self, step):
        """Right after a look."""
        newest = max(self._resumable.values(), default=0)
        assert step >= newest, f"the job restored step {step}, though there is {self._of(newest)}"
        self._resumable = None
        self._abandoned |= {id for id, other in self._earlier.items() if other > step}
        self.kept = {kept for kept in self.kept if kept <= step}

    @property
    def awaits_restore(self):
        return self._resumable is not None

    def _take(self, copies, outages):
        self.copies, steps = copies, self._steps(copies)
        best = min(steps, key=score_of, default=None)
        self.kept = {step for step in steps if step % MILESTONE == 0 or step % PIN_EVERY == 0 or step == best}
        if self._resumable is not None:
            still = self._in_reach(copies, outages)
            self._resumable = {id: step for id, step in self._resumable.items() if id in still}
            self._spare_the_hidden(outages)

    def _spare_the_hidden(self, outages):
        if any(outage.hides(Place("nvme")) for outage in outages):
            self.broken = set()

    def _write_off(self, step, excuse):
        self.excused[excuse] += 1
        print(f"step {step} is gone, as {excuse}: {self._of(step)}")

    def _steps(self, copies):
        return {step for id, step in recoverable(copies).items() if id not in self._abandoned}

    def _in_reach(self, copies, outages):
        seen = [copy for copy in copies if not any(outage.hides(copy.place) for outage in outages)]
        return {id: step for id, step in recoverable(seen).items() if id not in self._abandoned}

    def _is_beaten(self, step, copies):
        return any(score_of(copy.step) < score_of(step) for copy in [*copies, *self.copies])

    def _excuse(self, step, outages):
        before = [copy for copy in self.copies if copy.step == step]
        if any(copy.is_damaged and not copy.is_known_damaged for copy in before):
            return "its good copy expired while nobody had yet read the damaged one"
        is_squeezed = any(outage.tier == "nvme" for outage in outages)
        if is_squeezed and step % PIN_EVERY and all(copy.place.node for copy in before):
            return "it was held on the nodes until their space ran out"
        return None

    def _of(self, step, copies=None):
        found = (copy for copy in (self.copies if copies is None else copies) if copy.step == step)
        return [
            f"{c.id} on {c.place}: parts {sorted(c.good_parts)}{' damaged' * c.is_damaged}" for c in found
        ]
