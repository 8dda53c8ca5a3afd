"""Lets a command exit even if one of its threads is blocked on a hung mount.

A thread that waits for a FUSE daemon, or for some network file systems, cannot be killed, and a process
does not end before its last thread does. On a machine with such a mount, a child process therefore runs the
command. The parent never touches storage, and exits with the child's status as soon as that is known.
"""

import ctypes
import math
import mmap
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from tierctl.tiers.drivers.mounts import NETWORK_TYPES, mounts

_PR_SET_PDEATHSIG = 1
_FORWARDED = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
_CAN_HANG = {"fuse", "fuseblk", "virtiofs", *NETWORK_TYPES}
_POLL_SECONDS = 0.1
_SAME_INTERRUPT_SECONDS = 0.5
"""A signal to the process group reaches the child twice within this time: directly, and from the parent."""


def run_to_exit(command: Callable[[], None]) -> None:
    """Runs `command`, in a child process if a mount could hang. Call it before any thread has started."""
    if not _has_mount_that_can_hang():
        return command()
    parent = os.getpid()
    result = mmap.mmap(-1, 2)  # Shared with the child: whether the command has ended, and its status.
    sys.stdout.flush()
    sys.stderr.flush()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*_FORWARDED, signal.SIGCHLD})
    try:
        child = os.fork()
    except OSError:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return command()
    if not child:
        _tie_to_parent(parent)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        _run_as_child(command, result)
    status = _wait_for(child, result)
    if status < 0:
        with suppress(OSError):  # SIGKILL has no handler to reset.
            signal.signal(-status, signal.SIG_DFL)
        os.kill(parent, -status)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    sys.exit(status if status >= 0 else 128 - status)


def _has_mount_that_can_hang() -> bool:
    with suppress(OSError):
        for mount in mounts():
            is_automatic = mount.type == "autofs" and not mount.path.startswith(("/proc/", "/boot", "/efi"))
            if is_automatic or mount.type.partition(".")[0] in _CAN_HANG:
                return True
    return False


def _tie_to_parent(parent: int) -> None:
    """Makes the child die with its parent, and treats a SIGINT that arrives twice as one."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, *map(ctypes.c_ulong, (signal.SIGKILL, 0, 0, 0)))
    if os.getppid() != parent:
        os._exit(1)
    last = -math.inf

    def interrupt(*_: object) -> None:
        nonlocal last
        if time.monotonic() > last + _SAME_INTERRUPT_SECONDS:
            last = time.monotonic()
            raise KeyboardInterrupt

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, interrupt)


def _run_as_child(command: Callable[[], None], result: mmap.mmap) -> NoReturn:
    """Runs the command and publishes its exit status, without waiting for any thread."""
    status = 1
    inherited = [fd for fd in map(int, os.listdir("/proc/self/fd")) if _is_inherited(fd)]
    try:
        command()
        status = 0
    except SystemExit as ending:
        status = ending.code if isinstance(ending.code, int) else int(ending.code is not None)
    except BaseException:
        traceback.print_exc()
    finally:
        for stream in (sys.stdout, sys.stderr):
            try:
                stream.flush()
            except OSError:
                status = status or 1
        result[1] = status & 0xFF
        result[0] = 1
        for fd in inherited:  # Otherwise a reader of the output would wait for the pipe to close.
            with suppress(OSError):
                os.close(fd)
        os._exit(status)


def _is_inherited(fd: int) -> bool:
    with suppress(OSError):
        return os.get_inheritable(fd)
    return False


def _wait_for(child: int, result: mmap.mmap) -> int:
    """Forwards signals to the child, and returns its exit status, or minus the signal that ended it."""
    last_signal = 0
    while True:
        received = signal.sigtimedwait({*_FORWARDED, signal.SIGCHLD}, _POLL_SECONDS)
        if received and received.si_signo in _FORWARDED:
            os.kill(child, last_signal := received.si_signo)
        ended, status = os.waitpid(child, os.WNOHANG)
        if ended:
            return os.waitstatus_to_exitcode(status)
        if result[0]:
            return result[1]
        if last_signal and not received and _is_zombie(child):
            return -last_signal


def _is_zombie(pid: int) -> bool:
    with open(f"/proc/{pid}/stat", "rb") as stat:
        return stat.read().rpartition(b")")[2].split()[0] == b"Z"
