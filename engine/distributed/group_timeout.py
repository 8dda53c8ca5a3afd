"""Keeps a rank's waits in `save` shorter than the timeout of the training's process group."""

import time
from contextlib import suppress
from importlib import import_module

from tierctl.tiers.util.log import log

_NCCL_DEFAULT = 600.0
_USABLE_FRACTION = 0.9
_WARN_AFTER = 30.0


def default_group_timeout() -> float:
    """The shortest timeout among the default process group's backends. torch has no public API for this."""
    group = import_module("torch.distributed").group.WORLD
    timeouts = []
    for device in getattr(group, "_device_types", ()):
        with suppress(AttributeError, RuntimeError):
            timeouts.append(group._get_backend(device).options._timeout.total_seconds())
    return float(min(timeouts, default=_NCCL_DEFAULT))


class SaveStall:
    """Times one wait in `save`, and decides when the wait must end.

    While this rank waits, the others may enter the training's next collective. If that timed out, torch's
    watchdog would end the job with an error that names no cause.
    """

    def __init__(self, group_timeout: float) -> None:
        self.limit = _USABLE_FRACTION * group_timeout
        self._group_timeout = group_timeout
        self._began = self._alone_since = time.monotonic()
        self._has_warned = False

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def check(self, cause: str, *, others_are_training: bool) -> str | None:
        """Returns an error message if the wait must end now. Warns once if the wait is long.

        `others_are_training` says that other ranks may be training again. The limit counts from the last
        check at which it was false.
        """
        now = time.monotonic()
        if not self._has_warned and self.seconds > min(_WARN_AFTER, self.limit / 4):
            self._has_warned = True
            log.warning("training has waited %.0f s for %s", self.seconds, cause)
        if not others_are_training:
            self._alone_since = now
        if now - self._alone_since <= self.limit:
            return None
        return (
            f"gave up waiting for {cause}; the other ranks are about to reach the process group's timeout of "
            f"{self._group_timeout:g} s; pass a longer timeout to init_process_group to wait longer"
        )
