"""Formats a journal event as a line for the `tierctl` logger, or as a sentence for a command's output."""

from typing import NamedTuple

from tierctl.engine.storage.journal import Event
from tierctl.policies.config.units import format_duration, format_size
from tierctl.tiers import layout
from tierctl.tiers.util.log import log


class _Verb(NamedTuple):
    """The words for one kind of event."""

    present: str
    past: str
    preposition: str = "on"
    """The word that comes before the tier."""


_VERBS = {
    "annotate": _Verb("annotate", "annotated"),
    "commit": _Verb("commit", "committed", "to"),
    "copy": _Verb("copy", "copied", "to"),
    "delete": _Verb("delete", "deleted", "from"),
    "drill": _Verb("drill", "drilled"),
    "import": _Verb("import", "imported", "to"),
    "list": _Verb("list the run", "listed the run"),
    "pin": _Verb("pin", "pinned"),
    "preempt": _Verb("preempt at", "preempted at"),
    "rebuild": _Verb("rebuild replicas of", "rebuilt replicas of"),
    "repair": _Verb("repair", "repaired"),
    "replicate": _Verb("replicate", "replicated"),
    "restore": _Verb("restore", "restored", "from"),
    "rollback": _Verb("roll back to", "rolled back to"),
    "save": _Verb("save", "saved", "to"),
    "skip": _Verb("skip", "skipped"),
    "sweep": _Verb("sweep up after", "swept up after"),
    "unpin": _Verb("unpin", "unpinned"),
}


def _verb(event: Event) -> _Verb:
    return _VERBS.get(event.action, _Verb(event.action, event.action))


def log_event(event: Event) -> None:
    """Logs a completed action at INFO, as in `copied step 500 to tier "nvme": 1.5 GB in 2.1 s (reason)`.

    The size, the time and the reason appear if the event has them.
    """
    verb = _verb(event)
    subject = event.checkpoint if event.step is None else f"step {event.step}"
    if layout.is_weights_id(event.checkpoint or ""):
        subject = f"the weights of {subject}"
    place = f'{verb.preposition} tier "{event.tier}"' if event.tier else None
    size = None if event.bytes is None else format_size(event.bytes)
    if event.action == "restore":  # It may read only some of the checkpoint.
        size = f"read {size}"
    duration = None if event.seconds is None else f"in {format_duration(event.seconds)}"
    reason = f"({event.reason})" if event.reason else None
    line = _join(_join(verb.past, subject, place), _join(size, duration, reason), separator=": ")
    log.info("%s", line)


def sentence(event: Event, dry_run: bool = False) -> str:
    """Describes an event for a command's output. It gives the checkpoint's id, which commands accept."""
    verb = _verb(event)
    outcome = f"would {verb.present}" if dry_run else verb.past
    action = f"failed to {verb.present}" if event.error else outcome
    step = None if event.step is None or event.error else f"step {event.step}"  # An error names the step.
    subject = event.checkpoint or ("a crash" if event.action == "sweep" else step)
    place = f"{verb.preposition} {event.tier}" if event.tier else None
    size = f"({format_size(event.bytes)})" if event.bytes else None
    return _join(_join(action, subject, place, size), event.error or event.reason, separator=": ")


def _join(*parts: str | None, separator: str = " ") -> str:
    return separator.join(filter(None, parts))
