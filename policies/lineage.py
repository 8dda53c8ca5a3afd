"""Which checkpoints are on the live line, and what a name refers to."""

from functools import cached_property

from tierctl.errors import NotFound, UsageError
from tierctl.tiers import layout
from tierctl.tiers.inventory import Inventory
from tierctl.tiers.layout import Generation
from tierctl.tiers.manifest import Line, Manifest
from tierctl.tiers.marks import Start

LATEST = "latest"
Name = str | int


def line_through(checkpoint: Manifest) -> Line:
    """The line of a generation that goes on from `checkpoint`."""
    return (*checkpoint.line, checkpoint.position)


def root_of(generation: Generation, line: Line) -> Generation:
    return line[0].generation if line else generation


class Lineage:
    """The highest generation decides: its own checkpoints are live, and those on its line."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        heads = [(start.generation, start.line) for start in inventory.marks.of(Start)]
        heads += [
            (newest.position.generation, newest.line) for newest in [*inventory.checkpoints.values()][-1:]
        ]
        self.head: Generation | None
        self._line: Line
        self.head, self._line = max(heads, default=(None, ()))
        self._last_on_line = dict(self._line)

    @cached_property
    def highest(self) -> Generation | None:
        """Like `head`, but counting checkpoints whose manifests cannot be read."""
        unreadable = (id for listing in self._inventory.listings.values() for id in listing.unreadable)
        seen = [layout.parse_id(id)[1].generation for id in unreadable]
        return max([*seen, self.head] if self.head else seen, default=None)

    def on_line(self, position: layout.Position) -> bool:
        generation, sequence = position
        return (
            self.head is None or generation >= self.head or sequence <= self._last_on_line.get(generation, 0)
        )

    @cached_property
    def live(self) -> dict[str, Manifest]:
        """Oldest first. A step that was saved again counts only in its later form."""
        checkpoints = self._inventory.checkpoints.items()
        return {id: c for id, c in checkpoints if self._final_forms.get(c.step) is c}

    def superseding(self, checkpoint: Manifest) -> Manifest | None:
        """The later form of its step, if only that keeps it from being live."""
        if checkpoint.id in self.live or not self.on_line(checkpoint.position):
            return None
        return self._final_forms[checkpoint.step]

    @cached_property
    def _final_forms(self) -> dict[int, Manifest]:
        return {c.step: c for c in self._inventory.checkpoints.values() if self.on_line(c.position)}

    @property
    def latest(self) -> Manifest | None:
        return next(reversed(self.live.values()), None)

    def is_unrelated(self, checkpoint: Manifest) -> bool:
        """Whether it shares no history with the live line, as when a job started blind to it."""
        root = root_of(checkpoint.position.generation, checkpoint.line)
        return self.head is not None and root != root_of(self.head, self._line)

    def continuation(self) -> Line:
        """The line of a generation that goes on from wherever the run is."""
        return line_through(self.latest) if self.latest else self._line

    def find(self, name: Name) -> Manifest:
        """By "latest", a step, an id or a label. Of several, the live one wins, and then the newest."""
        if isinstance(name, bool) or not (isinstance(name, str) or hasattr(name, "__index__")):
            raise UsageError(f'a checkpoint is named by "latest", a step, an id or a label, not {name!r}')
        checkpoints = self._inventory.checkpoints
        text = name if isinstance(name, str) else str(int(name))
        if text.lower() == LATEST:
            matches, what = (
                list(self.live.values()),
                "checkpoint" + (" on its live line" if checkpoints else ""),
            )
        elif (digits := text.strip().replace("_", "")).isdecimal() and len(digits) < 20:
            matches, what = (
                [c for c in checkpoints.values() if c.step == int(digits)],
                f"checkpoint at step {text}",
            )
        else:
            ids = {text, *(pin.checkpoint for pin in self._inventory.marks.pins if pin.label == text)}
            matches, what = [c for c in checkpoints.values() if c.id in ids], f"checkpoint or label {text!r}"
            what += " (a step is written in digits, like 10000)" * text[:1].isdecimal()
        if not matches:
            raise NotFound(f'the run has no {what}; "tierctl ls" shows what there is')
        return max(matches, key=lambda checkpoint: (checkpoint.id in self.live, checkpoint.position))
