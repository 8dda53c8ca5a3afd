"""Random histories of a run, as plain values, with and without summaries."""

import random
from datetime import datetime, timedelta, timezone

from tierctl.policies.planning.compaction import next_summary
from tierctl.policies.planning.lineage import line_through, passed_by
from tierctl.tiers.format import document
from tierctl.tiers.format.manifest import Digest, Manifest
from tierctl.tiers.format.marks import Annotation, Finish, Pin, Receipt, Start, Unpin
from tierctl.tiers.format.run_marks import decode_mark
from tierctl.tiers.inventory import Inventory, Listing
from tierctl.tiers.layout import Generation, Position, checkpoint_id

TIERS = ("nvme", "lustre", "archive")
BEGIN = datetime(2026, 1, 1, tzinfo=timezone.utc)


def inventory_of(copies, marks):
    """An inventory with these copies on each tier, and these marks on the home tier."""
    by_name = {mark.name: mark for mark in marks}
    return Inventory(
        {t: Listing({c.id: c for c in copies[t]}, marks=by_name if t == "lustre" else {}) for t in TIERS}
    )


class RandomHistory:
    """Jobs, rollbacks and imports that continue from any checkpoint, and that may have missed any tier.

    `marks` has every mark that was written, and `files` what the compactions have left. With `disorder`, some
    marks arrive many restarts late, and some compactions start from an old listing.
    """

    def __init__(self, seed, restarts=60, disorder=True):
        self.random = random.Random(seed)
        self.marks, self.files, self.checkpoints, self.summaries = [], [], [], []
        self._disorder, self._late, self._old_listings = disorder, [], []
        self._copies = {tier: [] for tier in TIERS}
        for number in range(1, restarts + 1):
            self._time = BEGIN + timedelta(hours=number)
            self._restart(Generation(number, f"{self.random.getrandbits(31):08x}"))
            self._compact()
        self.files += self._late

    def visible_copies(self):
        """The copies that the last compaction saw, and others that were on tiers which were away."""
        return {tier: copies + self._some(self.checkpoints, 3) for tier, copies in self._copies.items()}

    def returned_marks(self):
        """Marks and summaries that come back from tiers which were away."""
        return self._some(self.marks, 12) + self._some(self.summaries, 2)

    def _some(self, items, most):
        return self.random.sample(items, min(len(items), self.random.randint(0, most)))

    def _chance(self, probability):
        return self.random.random() < probability

    def _restart(self, generation):
        by = self.random.choices(["job", "rollback", "import"], [20, 2, 1])[0]
        candidates = self.checkpoints[-3:] if by == "job" and self._chance(0.85) else self.checkpoints
        parent = self.random.choice(candidates) if candidates and self._chance(0.97) else None
        line = line_through(parent) if parent else ()
        named = by == "rollback" or self._chance(0.15)
        seen = [c for copies in self._copies.values() for c in copies if named or self._chance(0.1)]
        nodes = tuple(f"node-{n}" for n in range(6) if self._chance(0.7))
        fields = {
            "unlisted": None if self._chance(0.05) else tuple(t for t in TIERS if self._chance(0.1)),
            "passed": passed_by(line, (c.position for c in seen)) or None,
            "named": named or None,
            "source": "old/step-1" if self._chance(0.05) else None,
            "later_key": [generation.number] if self._chance(0.1) else None,
            "process": f"elsewhere-{generation.number // 2}",
            "previous_save": parent and parent.time,
            "nodes": nodes or None,
        }
        fields = {key: value for key, value in fields.items() if value is not None}
        marks = [Start(generation=generation, line=line, by=by, node="node-0", time=self._time, **fields)]
        saves = range(1, 1 + (0 if by == "rollback" else self.random.randint(0, 3)))
        saved = [self._save(Position(generation, n), (parent.step if parent else 0) + n, line) for n in saves]
        if saved:
            marks += self._marks_of_end(saved[-1])
        for mark in marks:
            self.marks.append(mark)
            (self._late if self._disorder and self._chance(0.03) else self.files).append(mark)
        if self._late and self._chance(0.05):
            self.files.append(self._late.pop(0))

    def _save(self, position, step, line):
        checkpoint = Manifest(
            run="run",
            id=checkpoint_id(step, position),
            step=step,
            time=self._time,
            line=line,
            bytes=1,
            parts=(Digest(0, 0),),
            diverged="model.weight" if self._chance(0.03) else None,
        )
        self.checkpoints.append(checkpoint)
        for tier, copies in self._copies.items():
            self._copies[tier] = [c for c in [*copies, checkpoint] if self._chance(0.85)]
        return checkpoint

    def _marks_of_end(self, last):
        end = {"generation": last.position.generation, "time": self._time + timedelta(minutes=30)}
        pin = Pin(checkpoint=last.id, label=f"v{last.step}")
        choices = [
            [],
            [Finish(outcome="preempted", **end)],
            [Finish(checkpoint=last.id, outcome="finished", drained=d, **end) for d in (None, True)],
            [Finish(checkpoint=last.id, outcome=outcome, **end) for outcome in ("finished", "failed")],
            [pin, *([Unpin(pin=pin.token)] if self._chance(0.5) else [])],
            [Annotation(checkpoint=last.id, metrics={"score": 1}, revision=1, given_up=self._chance(0.3))],
            [Receipt(tier="archive", manifest=last)],
        ]
        return self.random.choice(choices)

    def _compact(self):
        self._old_listings = [*self._old_listings[-10:], list(self.files)]
        is_stale = self._disorder and self._chance(0.15)
        listed = self.random.choice(self._old_listings) if is_stale else self.files
        if made := next_summary(inventory_of(self._copies, listed)):
            summary = decode_mark(made.name, document.encode(made), "the summary")
            self.summaries.append(summary)
            self.files = [mark for mark in self.files if not summary.replaces(mark.name)]
            self.files.append(summary)
