"""Keeps a lease alive while it is held, and sees that it goes afterwards."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from tierctl.errors import TierError, Unreachable
from tierctl.tiers.format.leases import LIFETIME, Lease
from tierctl.tiers.watchdog import Hung

_LONGEST_PAUSE = 5.0

Change = Callable[[Lease], None]


@contextmanager
def holding(lease: Lease, add: Change, remove: Change) -> Iterator[None]:
    """A failed write or deletion leaves its lease behind, expired, which tells a later pass that
    the unsealed files are nobody's."""
    try:
        add(lease)
    except Unreachable:
        lease.disown()  # It may have arrived all the same.
        raise
    holder = _Holder(lease, add, remove)
    try:
        yield
    except BaseException as error:
        holder.release(failed=True, patient=not isinstance(error, Hung))
        raise
    holder.release(failed=False, patient=True)


class _Holder:
    def __init__(self, lease: Lease, add: Change, remove: Change) -> None:
        self._written = [lease]
        self._lease = lease
        self._add = add
        self._remove = remove
        self._lock = threading.Lock()
        self._released = threading.Event()
        self._leaves_trace = False
        _in_background(self._renew)

    def release(self, *, failed: bool, patient: bool) -> None:
        """Never raises. What the tier does not allow now is tried again, since others wait for it."""
        self._leaves_trace = failed and self._lease.purpose in ("write", "delete")
        self._released.set()
        if not (patient and self._withdraw()):
            self._lease.disown()
            _in_background(self._keep_withdrawing)

    def _renew(self) -> None:
        while not self._released.wait(LIFETIME / 5):
            with self._lock, suppress(TierError):
                if not self._released.is_set():
                    self._written.append(replace(self._lease, expires=int(time.time() + LIFETIME)))
                    self._add(self._written[-1])
                    self._remove_all_but(1)

    def _withdraw(self) -> bool:
        with self._lock:
            if self._leaves_trace:
                with suppress(TierError):
                    self._add(replace(self._lease, expires=0))
                    self._leaves_trace = False
            with suppress(TierError):
                self._remove_all_but(0)
            return not self._written

    def _keep_withdrawing(self) -> None:
        pause, expiry = 0.05, time.monotonic() + LIFETIME
        while not self._withdraw() and time.monotonic() < expiry:
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _remove_all_but(self, newest: int) -> None:
        while len(self._written) > newest:
            self._remove(self._written[0])
            del self._written[0]


def _in_background(call: Callable[[], None]) -> None:
    with suppress(RuntimeError):  # No thread can start while Python shuts down.
        threading.Thread(target=call, name="tierctl-lease", daemon=True).start()
