"""Works out a run's history: which checkpoints are live, which are unseen, and what a name refers to."""

from bisect import bisect_left
from collections.abc import Collection, Iterable
from functools import cached_property
from itertools import dropwhile, takewhile

from tierctl.errors import NotFound, Refused, UsageError
from tierctl.tiers import layout
from tierctl.tiers.format.manifest import Line, Manifest
from tierctl.tiers.format.marks import Annotation, Start
from tierctl.tiers.inventory import Inventory
from tierctl.tiers.layout import Generation, Position

LATEST = "latest"
Name = str | int
"""A name for a checkpoint: "latest", a step, an id or a pin's label."""


def line_through(checkpoint: Manifest) -> Line:
    """The line of a generation that resumes from `checkpoint`."""
    return (*checkpoint.line, checkpoint.position)


def root_of(generation: Generation, line: Line) -> Generation:
    """The generation with which a history began."""
    return line[0].generation if line else generation


def is_latest(name: Name) -> bool:
    return isinstance(name, str) and name.lower() == LATEST


def covers(line: Line, position: Position) -> bool:
    """Whether `line` reaches `position` within that position's generation."""
    index = bisect_left(line, position)
    return index < len(line) and line[index].generation == position.generation


def passed_by(line: Line, positions: Iterable[Position]) -> Line:
    """Each generation's last entry of `positions`, unless `line` reaches it. Used for `Start.passed`."""
    last = {position.generation: position for position in sorted(positions)}
    return tuple(position for position in last.values() if not covers(line, position))


def _leaving(newest_first: Iterable[Start], position: Position) -> list[Start]:
    """The start marks of the generations since `position` was last on the live line, newest first."""
    later = takewhile(lambda start: start.generation > position.generation, newest_first)
    return list(takewhile(lambda start: not covers(start.line, position), later))


def _why_diverged(checkpoint: Manifest) -> str:
    return f"{checkpoint.diverged} holds a NaN or an infinity"


class Lineage:
    """A run's history, as the highest generation sees it.

    The live line consists of that generation's own checkpoints and those that it descends from.
    """

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        start = inventory.marks.newest_start()
        heads = [(start.generation, start.line)] if start else []
        for newest in [*inventory.checkpoints.values()][-1:]:
            heads.append((newest.position.generation, newest.line))
        self.head: Generation | None
        self._line: Line
        self.head, self._line = max(heads, default=(None, ()))

    @cached_property
    def highest(self) -> Generation | None:
        """The highest generation. Unlike `head`, it counts checkpoints whose manifests cannot be read."""
        unreadable = (id for listing in self._inventory.listings.values() for id in listing.unreadable)
        seen = [layout.parse_id(id)[1].generation for id in unreadable]
        return max([*seen, self.head] if self.head else seen, default=None)

    def on_line(self, position: Position) -> bool:
        return self.head is None or position.generation >= self.head or covers(self._line, position)

    @cached_property
    def live(self) -> dict[str, Manifest]:
        """The live checkpoints by id, oldest first.

        Of a step that was saved twice, only the later save counts, unless that one diverged.
        """
        checkpoints = self._inventory.checkpoints.items()
        return {id: c for id, c in checkpoints if self._final_saves.get(c.step) is c}

    def superseding(self, checkpoint: Manifest) -> Manifest | None:
        """The other save of the same step, if that is the only reason why `checkpoint` is not live."""
        if checkpoint.id in self.live or not self.on_line(checkpoint.position):
            return None
        return self._final_saves[checkpoint.step]

    @cached_property
    def _final_saves(self) -> dict[int, Manifest]:
        on_line = [c for c in self._inventory.checkpoints.values() if self.on_line(c.position)]
        return {c.step: c for c in on_line} | {c.step: c for c in on_line if not c.diverged}

    @property
    def latest(self) -> Manifest | None:
        return next(reversed(self.live.values()), None)

    @property
    def latest_healthy(self) -> Manifest | None:
        return next((c for c in reversed(self.live.values()) if not c.diverged), None)

    def is_unrelated(self, checkpoint: Manifest) -> bool:
        """Whether `checkpoint` shares no history with the live line, as when a job could not see the run."""
        root = root_of(checkpoint.position.generation, checkpoint.line)
        return self.head is not None and root != root_of(self.head, self._line)

    @cached_property
    def unseen(self) -> dict[str, Manifest]:
        """The checkpoints that a job could not see when it resumed from an older one, oldest first.

        No rule deletes them. Those that no outage hid, such as the last ones on a failed node, are unseen
        only until the live line reaches their step.
        """
        checkpoints = self._inventory.checkpoints.items()
        off_line = ((id, c) for id, c in checkpoints if not (c.diverged or self.on_line(c.position)))
        given_up = {note.checkpoint for note in self._inventory.marks.of(Annotation) if note.given_up}
        return {id: c for id, c in off_line if id not in given_up and self._is_unseen(c)}

    @property
    def unrelated_head(self) -> Manifest | None:
        """The newest checkpoint of an unrelated history, until a user has chosen between the two."""
        return next((c for c in reversed(self.unseen.values()) if self.is_unrelated(c)), None)

    def conflicts(self) -> list[str]:
        """Describes the unseen checkpoints, with the commands that keep or abandon them."""
        found = [self._describe_histories(self.unrelated_head)] if self.unrelated_head else []
        if related := [c for c in self.unseen.values() if not self.is_unrelated(c)]:
            steps, newest = sorted({c.step for c in related}), max(related, key=lambda c: c.step)
            span = f"step {steps[0]}" if len(steps) == 1 else f"steps {steps[0]} to {steps[-1]}"
            found.append(
                f"a job went on from an older checkpoint and could not see {span}, which the keep rules "
                f'therefore leave alone. To go on from step {newest.step}, run "tierctl rollback '
                f'{newest.id}"; to keep the present line and give that up, run "tierctl rollback latest"'
            )
        return found

    def divergence_warnings(self, name: Name, found: Manifest) -> list[str]:
        """The warnings about divergence for a caller that asked for `name` and got `found`."""
        if found.diverged:
            why = (
                "no healthy checkpoint can take its place" if is_latest(name) else "it was asked for by name"
            )
            return [f"step {found.step} has diverged ({_why_diverged(found)}), but {why}"]
        if is_latest(name) and (newest := self.latest) and newest.diverged:
            return [
                f"step {newest.step} has diverged ({_why_diverged(newest)}), so step {found.step} counts as "
                f"the latest; to use step {newest.step} all the same, name it"
            ]
        return []

    def passed(self, chosen: Manifest, *, named: bool) -> Line:
        """What a job that resumes from `chosen` knowingly leaves behind, for `Start.passed`.

        That is the rest of the live line and, if the checkpoint was `named`, any unrelated history.
        """
        listings, checkpoints = self._inventory.listings.values(), self._inventory.checkpoints.values()
        known = [c.position for c in checkpoints]
        known += [layout.parse_id(id)[1] for listing in listings for id in listing.unreadable]
        unrelated = (c.position for c in checkpoints if named and self.is_unrelated(c))
        shared = len(chosen.line) if self._line[: len(chosen.line)] == chosen.line else 0
        return passed_by(
            line_through(chosen), [*self._line[shared:], *filter(self.on_line, known), *unrelated]
        )

    def knowingly_abandoned(self, until: Generation) -> list[str]:
        """The checkpoints that a user saw and abandoned up to that generation, for `Summary.abandoned`."""
        off_line = (c for c in self._inventory.checkpoints.values() if not self.on_line(c.position))
        return [
            c.checkpoint_id
            for c in off_line
            if self._is_abandoned_in_summary(c)
            or any(
                start.generation <= until and start.named and covers(start.passed or (), c.position)
                for start in _leaving(self._starts_from(c), c.position)
            )
        ]

    def _is_abandoned_in_summary(self, checkpoint: Manifest) -> bool:
        """Whether the only summary lists the checkpoint as abandoned, and no later line has taken it back."""
        marks = self._inventory.marks
        is_listed = len(marks.summaries) == 1 and checkpoint.checkpoint_id in marks.summaries[0].abandoned
        return is_listed and not any(covers(start.line, checkpoint.position) for start in marks.recent_starts)

    def _starts_from(self, checkpoint: Manifest) -> list[Start]:
        """The start marks of the checkpoint's generation and of the later ones, newest first."""
        starts = self._inventory.marks.starts_since(checkpoint.position.generation)
        return sorted(starts, key=lambda start: start.generation, reverse=True)

    def _is_unseen(self, checkpoint: Manifest) -> bool:
        """Whether the generations that left `checkpoint` behind did so without knowing of it."""
        if self._is_abandoned_in_summary(checkpoint):
            return False
        position, is_unrelated = checkpoint.position, self.is_unrelated(checkpoint)
        starts = self._starts_from(checkpoint)
        leaving = _leaving(starts, position)
        if not leaving:
            return False
        first = leaving[-1]
        if first.unlisted is None:  # Its writer recorded nothing, so it counts as having seen everything.
            own = next((start for start in starts if start.generation == position.generation), None)
            if not (is_unrelated and own and own.unlisted is not None):
                return False
        was_hidden = False
        for start in leaving:
            is_passed = covers(start.passed or (), position)
            if self._was_hidden(checkpoint, start):
                if is_passed and start.named:
                    return False
                was_hidden = True
            elif is_passed or start.by == "rollback" or (start is first and start.named and not is_unrelated):
                return False
        latest = self.latest_healthy
        return was_hidden or is_unrelated or not latest or checkpoint.step > latest.step

    def _was_hidden(self, checkpoint: Manifest, start: Start) -> bool:
        """Whether `checkpoint` has a copy on a tier that `start` could not list, or on a lower one.

        Lower tiers count because the copy may have moved down since.
        """
        if not (unlisted := start.unlisted):
            return False
        tiers = dropwhile(lambda tier: tier not in unlisted, self._inventory.listings)
        return any(checkpoint.id in self._inventory.copies[tier] for tier in tiers)

    def _describe_histories(self, unrelated: Manifest) -> str:
        def end(checkpoint: Manifest) -> str:
            return f"step {checkpoint.step} ({checkpoint.id}, saved {checkpoint.time:%Y-%m-%d %H:%M} UTC)"

        latest = self.latest_healthy or self.latest
        other = f"ends at {end(latest)}" if latest else "has no checkpoint that is visible from this node"
        return (
            f'the run "{unrelated.run}" has two unrelated histories, because a job started from scratch '
            f"while it could not see the run. One ends at {end(unrelated)}, and the other {other}. To "
            'choose, run "tierctl rollback ID" with the id to go on from; the other history stays until '
            '"tierctl rm"'
        )

    def continuation(self) -> Line:
        """The line of a generation that continues from the run's latest checkpoint."""
        return line_through(self.latest) if self.latest else self._line

    def find(self, name: Name, weights: Collection[Manifest] = ()) -> Manifest:
        """Finds a checkpoint by name. Among several matches, the live one wins, and then the newest.

        "latest" is a diverged checkpoint only if the live line has no other. Any other name may also match
        one of `weights`, which stand for checkpoints that have no whole copy.
        """
        if isinstance(name, bool) or not (isinstance(name, str) or hasattr(name, "__index__")):
            raise UsageError(f'a checkpoint is named by "latest", a step, an id or a label, not {name!r}')
        checkpoints = [*self._inventory.checkpoints.values(), *weights]
        text = name if isinstance(name, str) else str(int(name))
        if is_latest(text):
            if self.unrelated_head:
                raise Refused(self._describe_histories(self.unrelated_head))
            matches = [self.latest_healthy] if self.latest_healthy else list(self.live.values())
            what = "checkpoint on its live line" if checkpoints else "checkpoint"
        elif (digits := text.strip().replace("_", "")).isdecimal() and len(digits) < 20:
            matches = [c for c in checkpoints if c.step == int(digits)]
            what = f"checkpoint at step {text}"
        else:
            ids = {pin.checkpoint for pin in self._inventory.marks.pins if pin.label == text}
            ids.add(layout.checkpoint_of(text))
            matches = [c for c in checkpoints if c.checkpoint_id in ids]
            hint = " (a step is written in digits, like 10000)" if text[:1].isdecimal() else ""
            what = f"checkpoint or label {text!r}{hint}"
        if not matches:
            raise NotFound(f'the run has no {what}; "tierctl ls" shows what there is')
        return max(matches, key=self._preference)

    def _preference(self, checkpoint: Manifest) -> tuple[bool, bool, bool, Position]:
        """Orders the matches of a name. Weights on the live line come before an abandoned checkpoint."""
        is_on_line = self.on_line(checkpoint.position)
        is_whole = not checkpoint.is_weights_only
        return checkpoint.id in self.live, is_on_line, is_whole, checkpoint.position
