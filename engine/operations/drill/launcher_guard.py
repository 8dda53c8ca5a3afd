"""Keeps a script out of the real run when its command starts it through ssh, a container or a scheduler.

Such a script inherits nothing from the drill, so it can learn of the drill only from the storage. From the
moment one of those launchers runs until the script saves to the scratch run, the drill holds a lease on the
real run's home tier. No job can open the run meanwhile. A job that is already open is not affected.
"""

import os
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from tierctl.engine.operations.drill import supervisor
from tierctl.engine.storage.drill_lease import DRILL_LEASE
from tierctl.errors import TierError
from tierctl.tiers.format.leases import Lease
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.log import ignoring

_LAUNCHERS = frozenset(
    {"ssh", "rsh", "pdsh", "clush", "docker", "docker-compose", "podman", "nerdctl", "kubectl", "oc", "ray"}
    | {"systemd-run", "run0", "machinectl", "tmux", "screen", "at", "qsub", "bsub", "condor_submit"}
)
_SLURM = frozenset({"srun", "sbatch"})
"""These launchers pass the environment on, unless they are given --export."""
_LINGER_SECONDS = 120
"""How many seconds the lease lasts after the command returns, if the script may still be starting."""


class LauncherGuard:
    """Holds the drill's lease while it is needed. Use it in a `with` block around one start of the script."""

    def __init__(self, home: Tier) -> None:
        self.launcher: str | None = None
        """The program for which the lease is held."""
        self._home = home
        self._lease = ExitStack()
        self._is_released = False

    def __enter__(self) -> "LauncherGuard":
        return self

    def __exit__(self, *_: object) -> None:
        self._lease.close()

    def check_command(self, command: Sequence[str]) -> None:
        """Takes the lease if that command line starts a process outside the drill."""
        program = os.path.basename(command[0]) if command else ""
        drops_environment = program in _SLURM and any(word.startswith("--export") for word in command)
        if (program in _LAUNCHERS or drops_environment) and not self.launcher and not self._is_released:
            self._lease.enter_context(self._home.leased(DRILL_LEASE, "read"))
            self.launcher = program

    def check_descendants(self, ancestor: int) -> None:
        """Checks the command line of every descendant of that process."""
        if not self.launcher and not self._is_released:
            for pid in supervisor.descendants(ancestor):
                with suppress(OSError), open(f"/proc/{pid}/cmdline", errors="replace") as file:
                    words = file.read().split("\0")
                    self.check_command(words)
                    if os.path.basename(words[0]).startswith(("sh", "bash", "dash", "python")):
                        self.check_command(words[1:])  # The launcher is itself a script.

    def release(self) -> None:
        """Releases the lease for good, because the script has reached the scratch run."""
        self._lease.close()
        self.launcher, self._is_released = None, True

    def extend(self) -> None:
        """Leaves a lease behind, for a script that may still be starting after its command has returned.

        The lease names no process, so only its expiry ends it.
        """
        if self.launcher:
            with ignoring(TierError, doing="leaving the drill's lease behind"):
                self._home.add_lease(Lease(DRILL_LEASE, "read", int(time.time()) + _LINGER_SECONDS, "0-0"))
