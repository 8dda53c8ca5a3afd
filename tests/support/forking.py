"""Real processes that start at once, because they fork from a server that has done the imports.

Ranks fork from the server of `multiprocessing`, through `CONTEXT`. Command lines, the movers' among them,
fork from a `support.fork_server`, through `Popen`. A test with the marker `fresh_mover` starts its movers as
new interpreters. With pytest's option `--no-fork`, every command line is a new interpreter.
"""

import inspect
import multiprocessing
import os
import pickle
import select
import socket
import subprocess
import sys
import tempfile
import zlib
from contextlib import contextmanager
from functools import cache
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

from support.fork_server import NUMBER, Request, serve

MARKER = "TIERCTL_TEST_SITE"
"""The variable that marks every process that a test has started."""
SERVERS = "TIERCTL_TEST_FORK_SERVERS"
"""The variable that names the folder with the servers' sockets. Without it, `Popen` forks nothing."""
FRESH_MOVER = "TIERCTL_TEST_FRESH_MOVER"
"""The variable that makes movers start as new interpreters."""
FRAMEWORKS = "TIERCTL_TEST_FRAMEWORKS"
"""The variable that lists more modules for the server of `CONTEXT` to import."""

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["support.preloaded"])

_PYTHON = sys.executable
_RealPopen = subprocess.Popen
_POPEN_ARGUMENTS = inspect.signature(_RealPopen._execute_child)
_COMMANDS_WITH_TORCH = {"drill", "export"}
_INHERITED_STATUS = ("Umask", "Uid", "Gid", "Groups", "Cap", "Cpus_allowed")


def start_server():
    """Starts the server of `CONTEXT`, unless it runs."""
    # The server serves all tests, and so must not be marked as a process of one.
    with mock.patch.dict(os.environ, {MARKER: ""}):
        forkserver.ensure_running()


@contextmanager
def serving_forks():
    """Lets `Popen` fork, in this process and in those that inherit its environment."""
    with tempfile.TemporaryDirectory(
        prefix="tierctl-forks-", dir="/tmp"
    ) as folder:  # Socket paths are short.
        os.environ[SERVERS] = folder
        with _listen(_core_socket()) as listener:
            arguments = listener.fileno(), os.getpid(), "support.preloaded_core"
            server = _RealPopen(
                [_PYTHON, "-m", "support.fork_server", *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
            )
        with server:
            yield
            server.kill()


def _core_socket():
    """The socket of the server without torch. It exists only for a caller with that server's settings.

    The name is a digest of the settings that a new interpreter inherits from its caller, and a fork does not.
    """
    status = Path("/proc/self/status").read_text().splitlines()
    settings = [
        [line for line in status if line.startswith(_INHERITED_STATUS)],
        [os.readlink(f"/proc/self/ns/{kind}") for kind in ("mnt", "net", "user", "uts")],
        Path("/proc/self/limits").read_text(),
        os.nice(0),
    ]
    return f"{os.environ[SERVERS]}/core-{zlib.crc32(repr(settings).encode())}"


@cache
def _torch_socket(owner):
    """Starts a server with torch for the process `owner`. It forks from the server of `CONTEXT`."""
    start_server()
    path = f"{os.environ[SERVERS]}/torch-{owner}"
    with _listen(path) as listener:
        CONTEXT.Process(target=_serve_with_torch, args=(listener, owner), daemon=True).start()
    return path


def _serve_with_torch(listener, owner):
    multiprocessing.current_process().daemon = False  # A daemon's forks could not start DataLoader workers.
    serve(listener, owner, "support.preloaded")


def _listen(path):
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(path)
    listener.listen()
    return listener


class Popen(_RealPopen):
    """`subprocess.Popen` for `[sys.executable, ...]` with `-c text`, `-m module` or a script, also after -u.

    With `torch`, the process has the imports of `support.preloaded`, else those of `support.preloaded_core`.
    It can be signalled and waited for as usual, but the kernel knows it as a child of the server. A new
    interpreter is started where a fork would differ from one: with `preexec_fn`, or when the caller has
    changed its user, umask, limits or namespaces.
    """

    _connection = None

    def __init__(self, *arguments, torch=False, **options):
        self._needs_torch = torch
        super().__init__(*arguments, **options)

    def _should_fork(self, call):
        is_plain = (
            call["args"][0] == _PYTHON
            and not call["preexec_fn"]
            and call["umask"] < 0
            and call["uid"] is None
        )
        return is_plain and SERVERS in os.environ and os.path.exists(_core_socket())

    def _execute_child(self, *arguments):
        call = _POPEN_ARGUMENTS.bind(self, *arguments).arguments
        if not self._should_fork(call):
            return super()._execute_child(*arguments)
        streams = enumerate((call["p2cread"], call["c2pwrite"], call["errwrite"]))
        descriptors = {number: number if given == -1 else given for number, given in streams}
        descriptors |= {number: number for number in call["pass_fds"]}
        environment = os.environ if call["env"] is None else call["env"]
        request = Request(
            command=[os.fsdecode(word) for word in call["args"]],
            cwd=os.path.abspath(call["cwd"] or "."),
            environment={name: os.fsdecode(value) for name, value in environment.items()},
            descriptors=list(descriptors),
            new_session=call["start_new_session"],
            parent=os.getpid(),
        )
        self._connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._connection.connect(_torch_socket(os.getpid()) if self._needs_torch else _core_socket())
        socket.send_fds(self._connection, [pickle.dumps(request)], list(descriptors.values()))
        (self.pid,) = NUMBER.unpack(self._connection.recv(NUMBER.size))
        self._child_created = True
        pipes = "p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite"
        return self._close_pipe_fds(*(call[name] for name in pipes))

    def _wait(self, timeout):
        if self._connection and self.returncode is None and timeout is not None:
            # The base class would poll, and notice the end up to 50 ms late.
            timeout = None if self._has_ended(max(timeout, 0)) else 0
        return super()._wait(timeout)

    def _has_ended(self, timeout):
        poller = select.poll()
        poller.register(self._connection, select.POLLIN)
        return poller.poll(None if timeout is None else timeout * 1000)

    def _try_wait(self, wait_flags):
        if not self._connection:
            return super()._try_wait(wait_flags)
        if not self._has_ended(0 if wait_flags & os.WNOHANG else None):
            return 0, 0
        with self._connection:
            return self.pid, *NUMBER.unpack(self._connection.recv(NUMBER.size))

    def _internal_poll(self, **options):
        if not self._connection:
            return super()._internal_poll(**options)
        if self.returncode is None and self._waitpid_lock.acquire(blocking=False):
            try:
                if self.returncode is None and (ended := self._try_wait(os.WNOHANG))[0]:
                    self._handle_exitstatus(ended[1])
            finally:
                self._waitpid_lock.release()
        return self.returncode


class _PopenThatForksMovers(Popen):
    def _should_fork(self, call):
        command = call["args"]
        is_mover = (
            isinstance(command, list) and command[1:2] == ["-c"] and "tierctl.engine.mover" in command[2]
        )
        is_mover = is_mover and call["start_new_session"] and str(os.getpid()) in command
        return is_mover and FRESH_MOVER not in os.environ and super()._should_fork(call)


def fork_movers():
    """Makes the movers that this process starts fork from the server. Other commands start as before."""
    subprocess.Popen = _PopenThatForksMovers


def run(command, *, timeout=150, **options):
    """`subprocess.run` through `Popen`. Unless `options` say otherwise, it captures the output as text."""
    captured = {
        "stdin": subprocess.DEVNULL,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.PIPE,
        "text": True,
    }
    with Popen(command, **captured | options) as process:
        try:
            stdout, stderr = process.communicate(timeout=timeout)
        finally:
            process.kill()
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


class Command:
    """A running `python -m tierctl`. Its output goes to files, which a surviving child cannot keep open."""

    def __init__(self, arguments, cwd, env=None):
        self.arguments = arguments
        self._out, self._err = (tempfile.TemporaryFile("w+") for _ in range(2))  # noqa: SIM115
        self.process = Popen(
            [_PYTHON, "-m", "tierctl", *arguments],
            torch=not _COMMANDS_WITH_TORCH.isdisjoint(arguments),
            cwd=cwd,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=self._out,
            stderr=self._err,
        )

    def result(self):
        """Waits for the end. Returns what `subprocess.run` would, with the output as text."""
        with self._out as out, self._err as err, self.process:
            try:
                self.process.wait(150)
            finally:
                self.process.kill()
            out.seek(0)
            err.seek(0)
            return subprocess.CompletedProcess(
                self.arguments, self.process.returncode, out.read(), err.read()
            )


def run_command(arguments, cwd, env=None):
    """Runs `python -m tierctl` with these arguments to its end."""
    return Command(arguments, cwd, env).result()
