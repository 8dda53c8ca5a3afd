"""Leases, which show who is working on a copy. A lease is an empty file whose name holds all its fields.

A lease is stored on the same tier as its copy, so everyone who can see the copy can see the lease. It is
empty so that it can be taken on a full disk. A reader and a deleter each write their own lease and then
look for the other's, so at least one of them notices the conflict.
"""

import hashlib
import os
import re
import secrets
import socket
import time
from dataclasses import dataclass, field
from functools import cache
from typing import Literal, cast, get_args

from tierctl.tiers import layout

Purpose = Literal["read", "move", "write", "delete", "hold", "damage", "call", "archive", "sealed"]
"""What a lease is for. "read", "write" and "delete" mean what they say, and the others are:
    move     the mover is reading the copy, but could read from another tier instead
    call     the leading mover asks all nodes to upload their parts
    hold     the copy is thawing, thawed or promoted by hand, and no keep rule may delete it
    damage   a reader found bad bytes; the lease stays until the copy is repaired
    archive  several tasks are making this copy, or are reading it as their source
    sealed   the copy needs components, and its manifest may not be visible on every machine yet
"""
LASTING = ("hold", "damage", "archive", "sealed")
"""The purposes of leases that outlive their process."""
NEVER = 10**11
"""An expiry time for a lease that must not expire."""

LIFETIME = 600.0
"""Seconds until a lease expires. It is renewed much earlier, so clocks may differ by minutes."""

_NAME = re.compile(
    rf"(.+)_({'|'.join(get_args(Purpose))})_([0-9]{{1,12}})_([0-9a-f]+-[0-9]{{1,9}})_([0-9a-f]+)"
)

_disowned: set[str] = set()


def node_name() -> str:
    return os.environ.get("TIERCTL_NODE") or socket.gethostname()


@cache
def _pid_namespace() -> str:
    """An id that is equal for two processes only if they share a boot and a pid namespace."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as boot:
            identity = boot.read() + os.readlink("/proc/self/ns/pid")
    except OSError:
        identity = secrets.token_hex(8)
    return hashlib.sha256(identity.encode()).hexdigest()[:12]


def this_process() -> str:
    """An id for this process that is unique across machines."""
    return f"{_pid_namespace()}-{os.getpid()}"


def is_running(process: str) -> bool | None:
    """Whether a process is running, given its id from `this_process`. None if it is on another machine."""
    namespace, _, pid = process.partition("-")
    if namespace != _pid_namespace() or not pid.isdecimal() or len(pid) > 9:
        return None
    try:
        os.kill(int(pid), 0)
        with open(f"/proc/{pid}/stat", "rb") as stat:
            return stat.read().rpartition(b")")[2].split()[0] != b"Z"
    except ProcessLookupError:
        return False
    except (OSError, IndexError):
        return True


def new_token() -> str:
    """A unique token that sorts by time. Of two writers, the one with the higher token waits."""
    return f"{time.time_ns():016x}{secrets.token_hex(2)}"


@dataclass(frozen=True)
class Lease:
    """One lease on one copy. `expires` is in seconds since 1970."""

    checkpoint: str
    purpose: Purpose
    expires: int
    process: str = field(default_factory=this_process)
    token: str = field(default_factory=new_token)

    @property
    def name(self) -> str:
        return f"{self.checkpoint}_{self.purpose}_{self.expires}_{self.process}_{self.token}"

    @classmethod
    def parse(cls, name: str) -> "Lease | None":
        """The lease with that file name, or None if it is not a lease's name."""
        match = _NAME.fullmatch(name)
        if not match or not (layout.is_id(match[1]) or layout.is_component_id(match[1])):
            return None
        return cls(match[1], cast(Purpose, match[2]), int(match[3]), match[4], match[5])

    def is_live(self, now: float) -> bool:
        """Whether the lease has not expired, and its process is not known to have ended."""
        running = None if self.purpose in LASTING else is_running(self.process)
        return now < self.expires and running is not False and self.token not in _disowned

    def disown(self) -> None:
        """Make this process ignore the lease. This is for a lease whose file could not be removed."""
        _disowned.add(self.token)
