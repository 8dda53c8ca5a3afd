"""Imports other tools' checkpoint folders and files into a run, as opaque files on its home tier."""

import hashlib
import os
import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path

from tierctl.engine.operations.context import CommandContext
from tierctl.engine.operations.marks import annotate
from tierctl.engine.storage.copy_writer import CopyWriter
from tierctl.engine.storage.directory import Folder, Member, is_draft, step_in
from tierctl.engine.storage.journal import Event
from tierctl.engine.storage.log_lines import log_event
from tierctl.engine.storage.room import require_room
from tierctl.engine.storage.transfer import RateLimiter
from tierctl.errors import Error, Refused, UsageError
from tierctl.policies.planning.actions import Action, Copy, CopyMarks, Delete, applied
from tierctl.policies.planning.generations import place_import, unfinished_job
from tierctl.policies.planning.lineage import Lineage
from tierctl.policies.planning.planner import plan
from tierctl.tiers import layout
from tierctl.tiers.driver import Stream
from tierctl.tiers.format.leases import is_running
from tierctl.tiers.format.manifest import Digest, File, Manifest, Metrics, Record
from tierctl.tiers.format.marks import Imported, Start
from tierctl.tiers.util.log import ignoring, log
from tierctl.tiers.util.threads import pipeline

_LOCK_ID = layout.scratch_id("0" * 8)
"""Imports take a lease on this id, so that only one runs at a time."""
_FILES_AT_ONCE = 4


@dataclass(frozen=True)
class ImportSettings:
    """The options of an import."""

    time: datetime | None = None
    """The checkpoint's time. The default is when the folder's newest file was written."""
    metrics: Metrics = field(default_factory=dict)
    quiet_time: float = 2.0
    """For how many seconds a folder must not have changed before it is read."""
    force: bool = False


def in_step_order(paths: Sequence[Path], step: int | None) -> list[tuple[int, str]]:
    """Returns each folder's step and path, sorted. Raises UsageError before anything is imported."""
    found: dict[int, str] = {}
    drafts = []
    for given in paths:
        path = os.path.abspath(given)
        if not os.path.exists(path):
            raise UsageError(f"{given} does not exist")
        named = (step_in(os.path.basename(name)) for name in (path, os.path.realpath(path)))
        number = next((number for number in (step, *named) if number is not None), None)
        if number is None and (number := _step_inside(path)) is None:
            raise UsageError(f"{given} has no step in its name or content; import it alone, with --step N")
        if is_draft(path):
            drafts.append((number, path))
        elif not os.path.samefile(found.setdefault(number, path), path):
            raise UsageError(f"{found[number]} and {path} would both be step {number}; import one at a time")
    return sorted([*found.items(), *drafts])


def _step_inside(path: str) -> int | None:
    """Returns the step that a checkpoint of a known format states, as Lightning's last.ckpt does."""
    from tierctl.engine.state.sources.formats import open_foreign  # It imports torch, which is slow.
    from tierctl.engine.state.sources.steps import step_of

    with ignoring(Error, doing=f"looking for a step in {path}"):
        return step_of(opened) if (opened := open_foreign(path, share=slice(0))) else None
    return None


def import_folders(
    context: CommandContext, folders: list[tuple[int, str]], settings: ImportSettings
) -> list[Event]:
    """Imports the folders, and continues after one that fails. Returns an event for each that it skipped."""
    context.require_home()
    context.inventory.require_known_marks()
    for _, path in folders:
        _refuse_overlap(context, path)
    skipped = []
    with _import_lock(context):
        _refuse_running_job(context, settings.force)
        for step, path in folders:
            try:
                skipped.append(_Import(context, step, Folder.scan(path), settings).run())
            except Error as error:
                context.fail(error if path in str(error) else f"{path}: {error}")
    return [event for event in skipped if event]


class _Import:
    """The import of one folder, or of a single file."""

    def __init__(self, context: CommandContext, step: int, folder: Folder, settings: ImportSettings) -> None:
        self.context = context
        self.home = context.run.home
        self.step = step
        self.folder = folder
        self.settings = settings

    def run(self) -> Event | None:
        """Imports the folder, or returns an event that says why it was skipped."""
        context = self.context
        self.folder.await_quiet(self.settings.quiet_time)
        earlier = self._earlier_import()
        if earlier and (present := context.inventory.checkpoints.get(earlier)):
            self._add_new_metrics(present)
            is_live = earlier in Lineage(context.inventory).live
            but = "" if is_live else ", but no longer live; --force imports it again"
            return Event(
                action="skip", checkpoint=earlier, reason=f"{self.folder.path} is imported already{but}"
            )

        start, position = place_import(context.inventory, self.step, earlier)
        draft = Manifest(
            run=context.run.policy.run,
            id=layout.checkpoint_id(self.step, position),
            step=self.step,
            time=self.settings.time or datetime.fromtimestamp(self.folder.modified, timezone.utc),
            line=start.line,
            metrics=self.settings.metrics,
            kind="files",
            bytes=self.folder.size,
            parts=(),
        )
        if earlier and not self.settings.force and self._would_be_pruned(draft):
            reason = f"{self.folder.path} was imported before, and no rule keeps it; --force brings it back"
            return Event(action="skip", checkpoint=earlier, reason=reason)
        require_room(context.run.policy.home, context.inventory[self.home.name], self.step, draft.bytes)

        began = time.monotonic()
        sealed = draft if context.dry_run else self._store(draft, start)
        done: list[Action] = [CopyMarks((start,), self.home.name), Copy(sealed, self.home.name, "")]
        context.inventory = applied(context.inventory, done)
        event = Event(
            action="import",
            checkpoint=sealed.id,
            tier=self.home.name,
            bytes=sealed.bytes,
            reason=self.folder.path,
        )
        context.record(event)
        if not context.dry_run:
            log_event(event.model_copy(update={"seconds": time.monotonic() - began}))
        return None

    def _earlier_import(self) -> str | None:
        """Returns the id under which this folder was imported before. Reads its files only if necessary.

        A rewritten folder with the same bytes counts as new if those bytes have left the live line, because
        training after a rollback may well produce them again.
        """
        inventory, fingerprint = self.context.inventory, self.folder.fingerprint
        marks = [m for m in inventory.marks.of(Imported) if layout.parse_id(m.checkpoint)[0] == self.step]
        origins = {mark.checkpoint: mark.origin for mark in marks}
        same_step = (c for c in inventory.checkpoints.values() if c.step == self.step)
        origins |= {checkpoint.id: checkpoint.origin for checkpoint in same_step if checkpoint.origin}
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
        if not self.context.dry_run:
            self.home.add_mark(Imported(checkpoint=current, origin=origin, fingerprint=fingerprint))
        return current

    def _add_new_metrics(self, present: Manifest) -> None:
        seen = [*present.metrics.items(), *self.context.inventory.marks.metrics(present).items()]
        known = set(map(repr, seen))  # Compared as text, since NaN does not equal itself.
        if new := dict(item for item in self.settings.metrics.items() if repr(item) not in known):
            annotate(self.context, present, new)

    def _would_be_pruned(self, draft: Manifest) -> bool:
        inventory = applied(self.context.inventory, [Copy(draft, self.home.name, "")])
        actions = plan(self.context.run.policy, inventory, datetime.now(timezone.utc)).actions
        return any(isinstance(action, Delete) and action.subject == draft.id for action in actions)

    def _store(self, draft: Manifest, start: Start) -> Manifest:
        """Copies the files to the home tier, seals the copy, and returns its manifest."""
        home, id = self.home, draft.id
        savings: list[int] = []  # The bytes that compression saved on each file.
        with CopyWriter(home, id) as writer:
            self.context.run.store_policy(home)
            try:
                record = self._read_all(
                    "importing",
                    lambda name, stream: savings.append(stream.size - writer.files.write(name, stream)),
                )
                writer.write_record(0, record)
                self._require_no_takeover()
            except BaseException:
                writer.discard()
                raise
            if start.name not in self.context.inventory[home.name].marks:
                home.add_mark(start)
            origin = _origin(record)
            sealed = draft.model_copy(update={"origin": origin, "parts": (Digest.of(record),)})
            sealed = writer.files.manifest(sealed, sum(savings))
            writer.seal(sealed)
            home.add_mark(Imported(checkpoint=id, origin=origin, fingerprint=self.folder.fingerprint))
        return sealed

    def _require_no_takeover(self) -> None:
        head = Lineage(self.context.inventory).head
        self.context.refresh_marks()
        if Lineage(self.context.inventory).head != head:
            raise Refused("a job or a rollback has taken over the run during the import")

    def _read_all(self, doing: str, sink: Callable[[str, Stream], object]) -> bytes:
        """Passes each file to `sink`, and returns the record of what was read."""
        with self.context.meter(f"{doing} {self.folder.path}", self.folder.size) as progress:
            limiter = RateLimiter(self.context.run.bandwidth(self.home), progress)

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
    """Identifies a folder's content by the hash of its record, which has every name and checksum."""
    return hashlib.sha256(record).hexdigest()


def _refuse_overlap(context: CommandContext, path: str) -> None:
    """Refuses a folder that overlaps the run's: the import would change it, or a prune could delete it."""
    source = os.path.realpath(path)
    for tier in context.run.tiers.values():
        if os.path.isabs(tier.driver.path) and not context.inventory[tier.name].error:
            ours = os.path.realpath(tier.locate())
            inside = os.path.relpath(source, ours).split(os.sep)[0]
            if os.path.commonpath([source, ours]) == source or layout.is_id(inside):
                raise UsageError(f'{path} and the run\'s folder on tier "{tier.name}" overlap')


def _refuse_running_job(context: CommandContext, force: bool) -> None:
    job = unfinished_job(context.inventory)
    running = is_running(job.process or "") if job else False
    if job and (running or (running is None and not force)):
        advice = "stop it first" if running else "if it has died, add --force"
        raise Refused(f"a job on {job.node} is saving to this run, and an import would replace it; {advice}")


@contextmanager
def _import_lock(context: CommandContext) -> Iterator[None]:
    """Waits until no other import is running, and then lists the home tier again.

    Two imports at once would each begin a generation, and the higher one would abandon the other's work.
    """
    if context.dry_run:
        yield
        return
    home = context.run.home
    while True:
        with home.leased(_LOCK_ID, "read") as others:
            if not others:
                context.inventory = context.inventory.with_listing(home.name, context.run.listing(home.name))
                context.require_home()
                yield
                return
        log.debug("waiting for another import of this run to finish")
        time.sleep(random.uniform(0.05, 0.5))
        home.wait_for_leases(_LOCK_ID, lambda lease: True)
