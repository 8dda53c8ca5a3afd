"""A server that runs Python command lines in forks of itself. `support.forking.Popen` is its client.

The server forks once for each connection. The child reads a `Request`, takes on what a new interpreter would
have inherited, sends its pid and runs the command. The server sends the wait status when the child has ended.
"""

import atexit
import ctypes
import os
import pickle
import runpy
import select
import socket
import struct
import sys
import tempfile
import threading
import time
import types
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

NUMBER = struct.Struct("i")
"""The format of the pid and of the wait status."""
MAX_REQUEST_BYTES = 200_000

_PR_SET_MM, _PR_SET_MM_MAP = 35, 14


class Request(NamedTuple):
    command: list[str]
    """The interpreter, perhaps -u, and then `-c text`, `-m module` or a script, with its arguments."""
    cwd: str
    environment: dict[str, str]
    descriptors: list[int]
    """The number that each descriptor sent with the request gets in the child."""
    new_session: bool
    parent: int


def serve(listener, owner, preload):
    """Serves until the process `owner` has ended. The module `preload` is imported at the first request."""
    owner_ended, children = os.pidfd_open(owner), {}
    while owner_ended not in (ready := select.select([listener, owner_ended, *children], [], [])[0]):
        for pidfd in children.keys() & ready:
            pid, connection = children.pop(pidfd)
            os.close(pidfd)
            with connection, suppress(OSError):  # The client may have been killed.
                connection.send(NUMBER.pack(os.waitpid(pid, 0)[1]))
        if listener in ready:
            import_module(preload)
            connection = listener.accept()[0]
            if pid := os.fork():
                children[os.pidfd_open(pid)] = pid, connection
                continue
            listener.close()
            os.close(owner_ended)
            for pidfd, (_, other_connection) in children.items():
                os.close(pidfd)
                other_connection.close()
            _run_child(connection)


def adopt_environment(environment):
    """Replaces the environment of a forked process, and what Python derived from it at start-up."""
    os.environ.clear()
    os.environ.update(environment)
    time.tzset()
    tempfile.tempdir = None
    sys.path[:0] = [path for path in environment.get("PYTHONPATH", "").split(os.pathsep) if path]


def _run_child(connection):
    """Runs one request, and exits as the interpreter does, but without freeing each object."""
    status = 1
    try:
        atexit._clear()
        with connection:
            message, received, *_ = socket.recv_fds(connection, MAX_REQUEST_BYTES, 64)
            request = pickle.loads(message)
            if request.new_session:
                os.setsid()
            shown = _show_in_proc(request)  # noqa: F841  # The kernel reads this buffer from now on.
            connection.send(NUMBER.pack(os.getpid()))
        _inherit_descriptors(dict(zip(request.descriptors, received, strict=True)))
        os.chdir(request.cwd)
        adopt_environment(request.environment)
        _report_as_parent(request.parent)
        _run_main(request.command[1:])
        status = 0
    except SystemExit as ending:
        if isinstance(ending.code, int | None):
            status = ending.code or 0
        else:
            print(ending.code, file=sys.stderr)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        try:
            threading._shutdown()
            atexit._run_exitfuncs()
            sys.stderr.flush()
            sys.stdout.flush()
        finally:
            os._exit(status)


def _show_in_proc(request):
    """Makes /proc show the request's command and environment, by which the tests find their processes."""
    command = b"".join(os.fsencode(word) + b"\0" for word in request.command)
    environment = b"".join(os.fsencode(f"{name}={value}\0") for name, value in request.environment.items())
    shown = ctypes.create_string_buffer(command + environment)
    start = ctypes.addressof(shown)
    middle, end = start + len(command), start + len(command) + len(environment)

    libc = ctypes.CDLL(None, use_errno=True)
    libc.sbrk.restype = ctypes.c_void_p
    # The other members of `struct prctl_mm_map` keep their values. proc(5) numbers these fields from 3.
    stat = dict(enumerate(Path("/proc/self/stat").read_text().rpartition(")")[2].split(), 3))
    code_data_and_heap = [int(stat[field]) for field in (26, 27, 45, 46, 47)]
    addresses = *code_data_and_heap, libc.sbrk(ctypes.c_long(0)), int(stat[28]), start, middle, middle, end
    memory_map = struct.pack("11QPIi", *addresses, 0, 0, -1)
    size, zero = ctypes.c_ulong(len(memory_map)), ctypes.c_ulong(0)
    if libc.prctl(_PR_SET_MM, ctypes.c_ulong(_PR_SET_MM_MAP), memory_map, size, zero):
        raise OSError(ctypes.get_errno(), "cannot set the command line; run pytest with --no-fork")
    return shown


def _inherit_descriptors(received):
    """`received` maps the number that each descriptor must get to the number that it has."""
    above_all = max(*received, *received.values()) + 1
    for offset, descriptor in enumerate(received.values()):
        os.dup2(descriptor, above_all + offset)
        os.close(descriptor)
    for offset, number in enumerate(received):
        os.dup2(above_all + offset, number)
        os.close(above_all + offset)


def _report_as_parent(parent):
    """Makes `os.getppid` name the client while it lives. A mover polls it to notice a dead trainer."""
    real_getppid, own_pid, parent_ended = os.getppid, os.getpid(), os.pidfd_open(parent)

    def getppid():
        if os.getpid() != own_pid:
            return real_getppid()
        return 1 if select.select([parent_ended], [], [], 0)[0] else parent

    os.getppid = getppid


def _open_standard_streams(unbuffered):
    sys.stdin = sys.__stdin__ = os.fdopen(0, closefd=False)
    sys.stdout = sys.__stdout__ = os.fdopen(1, "w", closefd=False)
    sys.stderr = sys.__stderr__ = os.fdopen(2, "w", buffering=1, errors="backslashreplace", closefd=False)
    if unbuffered:
        sys.stdout.reconfigure(line_buffering=True)


def _run_main(arguments):
    unbuffered = arguments[0] == "-u"
    first, *rest = arguments[1:] if unbuffered else arguments
    _open_standard_streams(unbuffered or os.environ.get("PYTHONUNBUFFERED"))
    if first == "-c":
        sys.argv = ["-c", *rest[1:]]
        sys.path.insert(0, "")
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        exec(compile(rest[0], "<string>", "exec"), vars(main))
    elif first == "-m":
        sys.argv = rest
        sys.path.insert(0, os.getcwd())
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = [first, *rest]
        sys.path.insert(0, os.path.dirname(os.path.abspath(first)))
        runpy.run_path(first, run_name="__main__")


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]), sys.argv[3])
