"""Renews a lease while it is held, and removes it afterwards."""

import threading
import time
from collections.abc import Callable
from dataclasses import replace

from tierctl.errors import TierError, Unreachable
from tierctl.tiers.format.leases import LIFETIME, Lease
from tierctl.tiers.util.backoff import Backoff
from tierctl.tiers.util.log import ignoring, log
from tierctl.tiers.util.threads import try_to_spawn
from tierctl.tiers.watchdog import Hung

_REMOVAL_RETRIES = Backoff(0.05, 5)


class HeldLease:
    """A context manager that holds and renews a lease. `add` writes a lease's file, and `remove` deletes it.

    A write or a deletion that fails leaves an expired lease behind, from which a later cleanup knows that it
    can delete the unsealed files.
    """

    def __init__(self, lease: Lease, add: Callable[[Lease], None], remove: Callable[[Lease], None]) -> None:
        self._lease = lease
        self._written = [lease]
        self._add = add
        self._remove = remove
        self._lock = threading.Lock()
        self._released = threading.Event()
        self._must_leave_expired = False

    def __enter__(self) -> None:
        try:
            self._add(self._lease)
        except Unreachable:
            self._lease.disown()  # The file may have been written despite the error.
            raise
        try_to_spawn(self._renew)

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        """Release the lease, without ever raising.

        If the tier fails or hangs, a background thread retries, since other processes may be waiting.
        """
        self._must_leave_expired = error is not None and self._lease.purpose in ("write", "delete")
        self._released.set()
        if isinstance(error, Hung) or not self._release():
            self._lease.disown()
            try_to_spawn(self._keep_releasing)

    def _renew(self) -> None:
        while not self._released.wait(LIFETIME / 5):
            with self._lock, ignoring(TierError, doing="renewing a lease"):
                if not self._released.is_set():
                    self._written.append(replace(self._lease, expires=int(time.time() + LIFETIME)))
                    self._add(self._written[-1])
                    self._remove_all_but(1)

    def _release(self) -> bool:
        """Try once to remove the lease's files. Returns whether all are gone."""
        with self._lock:
            if self._must_leave_expired:
                with ignoring(TierError, doing="leaving an expired lease"):
                    self._add(replace(self._lease, expires=0))
                    self._must_leave_expired = False
            with ignoring(TierError, doing="removing a lease"):
                self._remove_all_but(0)
            return not self._written

    def _keep_releasing(self) -> None:
        expiry = time.monotonic() + LIFETIME
        delays = _REMOVAL_RETRIES.delays()
        while not self._release() and time.monotonic() < expiry:
            log.debug("retrying the removal of the lease %s", self._lease.name)
            time.sleep(next(delays))

    def _remove_all_but(self, newest: int) -> None:
        while len(self._written) > newest:
            self._remove(self._written[0])
            del self._written[0]
