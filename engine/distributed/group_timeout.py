"""Keeps a rank's waits in `save` below the timeout of the training's process group."""

import math
import time
from contextlib import suppress
from importlib import import_module

from tierctl.tiers.util.log import log

_NCCL_DEFAULT = 600.0
_SHARE = 0.9
_LATEST_WARNING = 30.0


def default_group_timeout() -> float:
    """The shortest of its backends', in seconds. torch has no public way to read them."""
    group, timeouts = import_module("torch.distributed").group.WORLD, []
    for device in getattr(group, "_device_types", ()):
        with suppress(AttributeError, RuntimeError):
            timeouts.append(group._get_backend(device).options._timeout.total_seconds())
    return float(min(timeouts, default=_NCCL_DEFAULT))


class SaveStall:
    """One wait in `save`. The other ranks meanwhile go on into their next collective, whose watchdog
    would end the job with an error that names no cause."""

    def __init__(self, group_timeout: float = math.inf) -> None:
        self.limit = _SHARE * group_timeout
        self._group_timeout = group_timeout
        self._began = self._alone_since = time.monotonic()
        self._has_warned = False

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def check(self, cause: str, *, others_went_on: bool) -> str | None:
        """Logs the cause once the wait is long. Returns why it must end now, if it must."""
        now = time.monotonic()
        if not self._has_warned and self.seconds > min(_LATEST_WARNING, self.limit / 4):
            self._has_warned = True
            log.warning("training has waited %.0f s for %s", self.seconds, cause)
        if not others_went_on:
            self._alone_since = now
        if now - self._alone_since <= self.limit:
            return None
        return (
            f"gave up waiting for {cause}; the other ranks are about to reach the process group's timeout of "
            f"{self._group_timeout:g} s, which init_process_group(timeout=...) raises"
        )
