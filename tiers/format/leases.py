"""Leases: who is working on a copy just now. Each is an empty file whose name says it all.

A lease lies on the tier of its copy, where exactly those see it who can see the copy. Being empty,
it can be taken on a full disk. A reader and a deleter each write theirs and then look for the
other's, so at least one of them notices.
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

Purpose = Literal["read", "move", "write", "delete", "hold", "damage", "call", "archive"]
""""move" is the mover reading, which can turn to another tier. "call" asks all nodes for their parts."""
LASTING = ("hold", "damage", "archive")
"""These outlive their process. "damage" says that a reader found bad bytes, until they are mended.
"archive" is on a copy that several tasks are making, and on its source."""
NEVER = 10**11

LIFETIME = 600.0
"""A lease is renewed long before this is over, so clocks may differ by minutes."""

_NAME = re.compile(
    rf"(.+)_({'|'.join(get_args(Purpose))})_([0-9]{{1,12}})_([0-9a-f]+-[0-9]{{1,9}})_([0-9a-f]+)"
)

_disowned: set[str] = set()


def node_name() -> str:
    return os.environ.get("TIERCTL_NODE") or socket.gethostname()


@cache
def _process_table() -> str:
    """Equal for two processes only if a process id means the same to both."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as boot:
            identity = boot.read() + os.readlink("/proc/self/ns/pid")
    except OSError:
        identity = secrets.token_hex(8)
    return hashlib.sha256(identity.encode()).hexdigest()[:12]


def this_process() -> str:
    return f"{_process_table()}-{os.getpid()}"


def is_running(process: str) -> bool | None:
    """None for a process of another machine."""
    table, _, pid = process.partition("-")
    if table != _process_table() or not pid.isdecimal() or len(pid) > 9:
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
    """Unique, and lower for the earlier of two writers, which the later then waits for."""
    return f"{time.time_ns():016x}{secrets.token_hex(2)}"


@dataclass(frozen=True)
class Lease:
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
        match = _NAME.fullmatch(name)
        if not match or not layout.is_id(match[1]):
            return None
        return cls(match[1], cast(Purpose, match[2]), int(match[3]), match[4], match[5])

    def is_live(self, now: float) -> bool:
        running = None if self.purpose in LASTING else is_running(self.process)
        return now < self.expires and running is not False and self.token not in _disowned

    def disown(self) -> None:
        """For a lease whose file could not be removed: at least this process will not wait for it."""
        _disowned.add(self.token)
