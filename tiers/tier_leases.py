"""The leases of one run on one tier."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tierctl.tiers import layout
from tierctl.tiers.format.leases import LASTING, LIFETIME, NEVER, Lease, Purpose, new_token
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.lease_renewal import HeldLease
from tierctl.tiers.tier_files import TierFiles
from tierctl.tiers.util.backoff import Backoff
from tierctl.tiers.util.log import log

_LEASE_POLLING = Backoff(0.01, 2)


class TierLeases(TierFiles):
    """The methods of `Tier` that list, hold and wait for leases."""

    def leases(self) -> list[Lease]:
        return [lease for entry in self.list_folder(layout.LEASES) if (lease := Lease.parse(entry.name))]

    def live_leases(self) -> list[Lease]:
        return [lease for lease in self.leases() if lease.is_live(time.time())]

    def add_lease(self, lease: Lease) -> None:
        self.write(f"{layout.LEASES}/{lease.name}", b"")

    def remove_lease(self, lease: Lease) -> None:
        """A lease that ends with its process may return after a power cut, as if the cut had come earlier."""
        remove = self.driver.delete if lease.purpose in LASTING else self.driver.discard
        self._call(remove, f"{layout.LEASES}/{lease.name}")

    def leases_for(self, checkpoint: str, purpose: Purpose) -> list[Lease]:
        """The leases with that purpose on a copy, live or not."""
        return [lease for lease in self._leases_on(checkpoint) if lease.purpose == purpose]

    def writers(self, checkpoint: str) -> set[str]:
        """The tokens of the live write leases on that copy."""
        return {lease.token for lease in self.leases_for(checkpoint, "write") if lease.is_live(time.time())}

    def remove_leases(self, checkpoint: str, purpose: Purpose) -> None:
        """Remove all leases with that purpose from a copy."""
        for lease in self.leases_for(checkpoint, purpose):
            self.remove_lease(lease)

    def damage_in(self, copy: Manifest) -> list[Lease]:
        """The damage leases on a copy and on its components."""
        folders = {copy.id, *copy.components}
        return [lease for lease in self.leases() if lease.purpose == "damage" and lease.checkpoint in folders]

    def clear_damage(self, copy: Manifest) -> None:
        """Remove the damage leases of a copy whose files, and whose components' files, are all intact."""
        for lease in self.damage_in(copy):
            self.remove_lease(lease)

    def note_damage(self, checkpoint: str) -> None:
        """Record that a copy is damaged, so that no later plan deletes a good copy in favour of it."""
        if not self.leases_for(checkpoint, "damage"):
            self.add_lease(Lease(checkpoint, "damage", NEVER))

    @contextmanager
    def leased(self, checkpoint: str, purpose: Purpose, token: str | None = None) -> Iterator[list[Lease]]:
        """Hold and renew a lease during the block. Yields the live leases of others on the same copy."""
        with self.holding(checkpoint, purpose, token) as others:
            yield [lease for lease in others if lease.checkpoint == checkpoint]

    @contextmanager
    def holding(self, checkpoint: str, purpose: Purpose, token: str | None = None) -> Iterator[list[Lease]]:
        """Like `leased`, but it yields the live leases of others on all copies."""
        held = Lease(checkpoint, purpose, int(time.time() + LIFETIME), token=token or new_token())
        with HeldLease(held, self.add_lease, self.remove_lease):
            yield self._other_leases(held)

    @contextmanager
    def writing(self, checkpoint: str, *, alone: bool = True, portion: str = "") -> Iterator[list[Lease]]:
        """Hold the write lease on a copy. It first waits for deleters and, if `alone`, for earlier writers.

        `portion` is for tasks that divide a copy among them. Its first six hex digits identify the division,
        and its last six this task's piece. A task does not wait for other pieces of the same division.

        Yields the live leases of others on all copies, as they were after the wait.
        """
        token = new_token() + portion

        def has_priority(other: Lease) -> bool:
            is_other_piece = other.token[-12:-6] == portion[:6] and other.token[-6:] != portion[6:]
            is_earlier_writer = other.purpose == "write" and other.token < token
            return other.purpose == "delete" or (alone and is_earlier_writer and not is_other_piece)

        with self.holding(checkpoint, "write", token) as others:
            if ahead := {
                each.token for each in others if each.checkpoint == checkpoint and has_priority(each)
            }:
                self.wait_for_leases(checkpoint, lambda lease: lease.token in ahead)
                others = [lease for lease in self.live_leases() if lease.token != token]
            yield others

    def wait_for_leases(
        self, checkpoint: str, must_wait: Callable[[Lease], bool], deadline: float = math.inf
    ) -> None:
        """Wait until no live lease on the copy satisfies `must_wait`, or until the monotonic `deadline`.

        The wait also ends without a deadline, since leases expire.
        """
        delays = _LEASE_POLLING.delays()
        while time.monotonic() < deadline:
            if not any(must_wait(each) and each.is_live(time.time()) for each in self._leases_on(checkpoint)):
                return
            log.debug('tier "%s": waiting for a lease on %s to end', self.name, checkpoint)
            time.sleep(next(delays))

    def _leases_on(self, checkpoint: str) -> list[Lease]:
        return [lease for lease in self.leases() if lease.checkpoint == checkpoint]

    def _other_leases(self, held: Lease) -> list[Lease]:
        """The live leases of others.

        A writer or deleter takes over the work of earlier ones on its copy, so it removes their dead leases.
        """
        live = []
        for lease in (each for each in self.leases() if each.token != held.token):
            if lease.is_live(time.time()):
                live.append(lease)
            elif held.purpose in ("write", "delete") and lease.checkpoint == held.checkpoint:
                self.remove_lease(lease)
        return live
