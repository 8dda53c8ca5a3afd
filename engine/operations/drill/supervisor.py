"""A program that runs a command, and kills all of its processes once it ends or stdin closes.

torchrun's workers and the mover have sessions of their own, so no process group holds them all. This process
is their subreaper, and inherits each one when its parent dies. Its stdin closes even if the drill is killed.

It is run as a file, and uses only the standard library.
"""

import ctypes
import os
import resource
import select
import signal
import subprocess
import sys
from contextlib import suppress

_PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 15, 36
_CANNOT_START = 127


def _parents() -> dict[int, int]:
    """The parent of every process, by process id."""
    found = {}
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as stat:
            found[int(pid)] = int(stat.read().rpartition(b")")[2].split()[1])
    return found


def descendants(ancestor: int) -> set[int]:
    parents, found = _parents(), {ancestor}
    while more := {pid for pid, parent in parents.items() if parent in found} - found:
        found |= more
    return found - {ancestor}


def _kill_descendants() -> None:
    """Kills with SIGKILL, as a crash would, because a script may answer SIGTERM by requeueing its job."""
    while children := [pid for pid, parent in _parents().items() if parent == os.getpid()]:
        for pid in children:
            with suppress(PermissionError):
                os.kill(pid, signal.SIGKILL)
        os.wait()


def main(name: str, limit: str, value: str, *command: str) -> int:
    """Runs the command, with the process name and resource limit by which descendants detect the drill."""
    ctypes.CDLL(None).prctl(_PR_SET_NAME, name.encode(), *map(ctypes.c_ulong, (0, 0, 0)))
    with suppress(OSError, ValueError):
        resource.setrlimit(int(limit), (int(value), resource.getrlimit(int(limit))[1]))
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)  # Unlike SIG_IGN, this does not pass on to the command.
    try:
        script = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    except OSError as error:
        print(f"cannot start {command[0]}: {error.strerror}", file=sys.stderr)
        return _CANNOT_START
    while (status := script.poll()) is None and not select.select([sys.stdin], [], [], 0.05)[0]:
        pass
    _kill_descendants()
    return 128 - status if status and status < 0 else status or 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
