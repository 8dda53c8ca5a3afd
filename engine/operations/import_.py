"""Takes other tools' checkpoint folders into a run, as opaque files on its home tier."""

import hashlib
import os
import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime, timezone

from tierctl.engine.operations.context import CommandContext
from tierctl.engine.operations.marks import annotate
from tierctl.engine.storage.copy_writer import CopyWriter
from tierctl.engine.storage.directory import Folder, Member, is_draft, step_in
from tierctl.engine.storage.journal import Event
from tierctl.engine.storage.transfer import RateLimiter
from tierctl.errors import Error, Full, Refused, UsageError
from tierctl.policies.planning.actions import Action, Copy, CopyMarks, Delete, applied
from tierctl.policies.planning.lineage import Lineage
from tierctl.policies.planning.planner import no_room, plan, room_on
from tierctl.policies.planning.succession import place_import, unfinished_job
from tierctl.tiers import layout
from tierctl.tiers.driver import Stream
from tierctl.tiers.format.leases import is_running
from tierctl.tiers.format.manifest import Digest, File, Manifest, Metrics, Record
from tierctl.tiers.format.marks import Imported, Start
from tierctl.tiers.util.threads import pipeline

_TURN = layout.scratch_id("0" * 8)
"""Imports lease it to take turns."""
_FILES_AT_ONCE = 4

Sink = Callable[[str, Stream], object]


@dataclass(frozen=True)
class Settings:
    time: datetime | None = None
    """By default, when the folder's newest file was written."""
    metrics: Metrics = field(default_factory=dict)
    settle: float = 2.0
    """For how many seconds a folder must not have changed."""
    force: bool = False


def in_step_order(paths: Sequence[str], step: int | None) -> list[tuple[int, str]]:
    """Finds all that is wrong with the arguments before anything is imported."""
    found: dict[int, str] = {}
    drafts = []
    for given in paths:
        path = os.path.abspath(os.path.expanduser(given))
        if not os.path.isdir(path):
            raise UsageError(f"{given} {'is not a folder' if os.path.exists(path) else 'does not exist'}")
        named = (step_in(os.path.basename(name)) for name in (path, os.path.realpath(path)))
        number = next((number for number in (step, *named) if number is not None), None)
        if number is None:
            raise UsageError(f"the name of {given} tells no step; import it alone, with --step N")
        if is_draft(path):
            drafts.append((number, path))
        elif not os.path.samefile(found.setdefault(number, path), path):
            raise UsageError(f"{found[number]} and {path} would both be step {number}; import one at a time")
    return sorted([*found.items(), *drafts])


def ingest(operator: CommandContext, folders: list[tuple[int, str]], settings: Settings) -> list[Event]:
    """Goes on past a folder that fails. Returns an account of those that needed nothing."""
    operator.require_home()
    operator.inventory.require_known_marks()
    for _, path in folders:
        _refuse_overlap(operator, path)
    skipped = []
    with _turn(operator):
        _refuse_running_job(operator, settings.force)
        for step, path in folders:
            try:
                skipped.append(_Import(operator, step, Folder.scan(path), settings).run())
            except Error as error:
                operator.fail(error if path in str(error) else f"{path}: {error}")
    return [event for event in skipped if event]


class _Import:
    def __init__(self, operator: CommandContext, step: int, folder: Folder, settings: Settings) -> None:
        self.operator = operator
        self.home = operator.run.home
        self.step = step
        self.folder = folder
        self.settings = settings

    def run(self) -> Event | None:
        operator = self.operator
        self.folder.await_quiet(self.settings.settle)
        known = self._earlier_import()
        if known and (present := operator.inventory.checkpoints.get(known)):
            self._add_new_metrics(present)
            live = known in Lineage(operator.inventory).live
            but = "" if live else ", but no longer live; --force imports it anew"
            return Event(
                action="skip", checkpoint=known, reason=f"{self.folder.path} is imported already{but}"
            )

        start, position = place_import(operator.inventory, self.step, known)
        draft = Manifest(
            run=operator.run.policy.run,
            id=layout.checkpoint_id(self.step, position),
            step=self.step,
            time=self.settings.time or datetime.fromtimestamp(self.folder.modified, timezone.utc),
            line=start.line,
            metrics=self.settings.metrics,
            kind="files",
            bytes=self.folder.size,
            parts=(),
        )
        if known and not self.settings.force and self._would_be_pruned(draft):
            reason = f"{self.folder.path} was imported before, and no rule keeps it; --force brings it back"
            return Event(action="skip", checkpoint=known, reason=reason)
        if draft.bytes > (room := room_on(operator.run.policy.home, operator.inventory)):
            raise Full(no_room(operator.run.policy.home, self.step, draft.bytes, room))

        sealed = draft if operator.dry_run else self._store(draft, start)
        done: list[Action] = [CopyMarks((start,), self.home.name), Copy(sealed, self.home.name, "")]
        operator.inventory = applied(operator.inventory, done)
        facts = {"checkpoint": sealed.id, "tier": self.home.name, "bytes": sealed.bytes}
        operator.record(Event.model_validate({"action": "import", "reason": self.folder.path, **facts}))
        return None

    def _earlier_import(self) -> str | None:
        """The id under which this folder came in before. Reads the files only where it must.

        A folder that was written anew counts as new if its bytes have left the live line, since
        training that has gone back may well arrive at them again.
        """
        inventory, fingerprint = self.operator.inventory, self.folder.fingerprint
        marks = [m for m in inventory.marks.of(Imported) if layout.parse_id(m.checkpoint)[0] == self.step]
        origins = {mark.checkpoint: mark.origin for mark in marks}
        origins |= {
            c.id: c.origin for c in inventory.checkpoints.values() if c.origin and c.step == self.step
        }
        lineage = Lineage(inventory)
        on_line = (id for id in origins if lineage.on_line(layout.parse_id(id)[1]))
        current = max(on_line, key=layout.parse_id, default=None)
        untouched = [mark.checkpoint for mark in marks if mark.fingerprint == fingerprint]
        if untouched and (current in untouched or not self.settings.force):
            return max(untouched, key=layout.parse_id)
        if current is None:
            return None
        origin = _origin(self._read_all("comparing", lambda name, stream: sum(1 for _ in stream)))
        if origin != origins[current]:
            return None
        if not self.operator.dry_run:
            self.home.add_mark(Imported(checkpoint=current, origin=origin, fingerprint=fingerprint))
        return current

    def _add_new_metrics(self, present: Manifest) -> None:
        seen = [*present.metrics.items(), *self.operator.inventory.marks.metrics(present).items()]
        known = set(map(repr, seen))  # NaN equals nothing.
        if new := dict(item for item in self.settings.metrics.items() if repr(item) not in known):
            annotate(self.operator, present, new)

    def _would_be_pruned(self, draft: Manifest) -> bool:
        inventory = applied(self.operator.inventory, [Copy(draft, self.home.name, "")])
        actions = plan(self.operator.run.policy, inventory, datetime.now(timezone.utc)).actions
        return any(isinstance(action, Delete) and action.subject == draft.id for action in actions)

    def _store(self, draft: Manifest, start: Start) -> Manifest:
        home, id = self.home, draft.id
        saved: list[int] = []
        with CopyWriter(home, id) as writer:
            self.operator.run.store_policy(home)
            try:
                record = self._read_all(
                    "importing", lambda name, s: saved.append(s.size - writer.files.write(name, s))
                )
                writer.write_record(0, record)
                self._require_no_takeover()
            except BaseException:
                writer.discard()
                raise
            if start.name not in self.operator.inventory[home.name].marks:
                home.add_mark(start)
            sealed = draft.model_copy(update={"origin": _origin(record), "parts": (Digest.of(record),)})
            sealed = writer.files.manifest(sealed, sum(saved))
            writer.seal(sealed)
            home.add_mark(
                Imported(checkpoint=id, origin=_origin(record), fingerprint=self.folder.fingerprint)
            )
        return sealed

    def _require_no_takeover(self) -> None:
        head = Lineage(self.operator.inventory).head
        self.operator.refresh_marks()
        if Lineage(self.operator.inventory).head != head:
            raise Refused("a job or a rollback has taken over the run during the import")

    def _read_all(self, doing: str, sink: Sink) -> bytes:
        """Gives each file to `sink`, and returns the record of what was read."""
        with self.operator.meter(f"{doing} {self.folder.path}", self.folder.size) as progress:
            limiter = RateLimiter(self.operator.run.policy.home.bandwidth, progress)

            def read(member: Member) -> File:
                name = f"{layout.FILES}/{member.name}"
                return self.folder.checksummed(
                    member, lambda blocks: sink(name, Stream(limiter(blocks), member.size))
                )

            files = list(pipeline(read, self.folder.files, _FILES_AT_ONCE))
        self.folder.require_unchanged()
        empty = [f"{layout.FILES}/{name}" for name in self.folder.empty_folders]
        return Record(files=files, empty_folders=empty).encode()


def _origin(record: bytes) -> str:
    return hashlib.sha256(record).hexdigest()


def _refuse_overlap(operator: CommandContext, path: str) -> None:
    """The import would change its own source, or a later prune could delete it."""
    source = os.path.realpath(path)
    for tier in operator.run.tiers.values():
        if os.path.isabs(tier.driver.path) and not operator.inventory[tier.name].error:
            ours = os.path.realpath(tier.locate())
            inside = os.path.relpath(source, ours).split(os.sep)[0]
            if os.path.commonpath([source, ours]) == source or layout.is_id(inside):
                raise UsageError(f'{path} and the run\'s folder on tier "{tier.name}" overlap')


def _refuse_running_job(operator: CommandContext, force: bool) -> None:
    job = unfinished_job(operator.inventory)
    running = is_running(job.process or "") if job else False
    if job and (running or (running is None and not force)):
        advice = "stop it first" if running else "if it has died, add --force"
        raise Refused(f"a job on {job.node} is saving to this run, and an import would replace it; {advice}")


@contextmanager
def _turn(operator: CommandContext) -> Iterator[None]:
    """Two imports at once would each start a generation, and one would abandon the other's."""
    if operator.dry_run:
        yield
        return
    home = operator.run.home
    while True:
        with home.leased(_TURN, "read") as rivals:
            if not rivals:
                operator.inventory = operator.inventory.having(home.name, operator.run.listing(home.name))
                operator.require_home()
                yield
                return
        time.sleep(random.uniform(0.05, 0.5))
        home.wait_for_leases(_TURN, lambda lease: True)
