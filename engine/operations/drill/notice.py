"""Keeps a script out of the real run when its command hands it to ssh, a container engine or a scheduler.

Such a script inherits nothing from the drill, so only the storage can tell it. While one of those
programs is in play and the script has not saved to the scratch run, the drill holds a lease on the real
run's home tier, and no job opens the run. A job that is already open never looks at it.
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

_LAUNCHERS = frozenset(
    {"ssh", "rsh", "pdsh", "clush", "docker", "docker-compose", "podman", "nerdctl", "kubectl", "oc", "ray"}
    | {"systemd-run", "run0", "machinectl", "tmux", "screen", "at", "qsub", "bsub", "condor_submit"}
)
_SLURM = frozenset({"srun", "sbatch"})
"""These pass on the environment unless they are told otherwise."""
_AFTER_DETACHING = 120
"""For how many seconds the lease outlasts a command that has returned at once."""


class Notice:
    """The drill's side. Use it in a `with` block around one start of the script."""

    def __init__(self, home: Tier) -> None:
        self.launcher: str | None = None
        """The program for which the lease is held."""
        self._home = home
        self._lease = ExitStack()
        self._is_withdrawn = False

    def __enter__(self) -> "Notice":
        return self

    def __exit__(self, *_: object) -> None:
        self._lease.close()

    def consider(self, command: Sequence[str]) -> None:
        """Takes the lease if that command line starts a process outside the drill."""
        program = os.path.basename(command[0]) if command else ""
        drops = program in _SLURM and any(word.startswith("--export") for word in command)
        if (program in _LAUNCHERS or drops) and not self.launcher and not self._is_withdrawn:
            self._lease.enter_context(self._home.leased(DRILL_LEASE, "read"))
            self.launcher = program

    def watch(self, ancestor: int) -> None:
        """Considers all that runs below that process."""
        if not self.launcher and not self._is_withdrawn:
            for pid in supervisor.descendants(ancestor):
                with suppress(OSError), open(f"/proc/{pid}/cmdline", errors="replace") as file:
                    words = file.read().split("\0")
                    self.consider(words)
                    if os.path.basename(words[0]).startswith(("sh", "bash", "dash", "python")):
                        self.consider(words[1:])  # The launcher is itself a script.

    def withdraw(self) -> None:
        """The script has reached the scratch run."""
        self._lease.close()
        self.launcher, self._is_withdrawn = None, True

    def outlast(self) -> None:
        """The command has returned, and its script may still be starting. This lease names no process."""
        if self.launcher:
            with suppress(TierError):
                self._home.add_lease(Lease(DRILL_LEASE, "read", int(time.time()) + _AFTER_DETACHING, "0-0"))
