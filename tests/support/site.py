"""The tiers and the policy of one test, with helpers to inspect and damage them and to run programs."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
from contextlib import suppress
from pathlib import Path

import psutil
import yaml

from support import forking
from support.faulty import Fault
from support.forking import MARKER, run_command
from support.waiting import wait_for

DRIVERS = {"host": "memory", "nvme": "local", "lustre": "shared", "archive": "shared"}


def processes_with(variable, value):
    """Returns the other processes that have this variable and value in their environment."""
    entry, found = os.fsencode(f"\0{variable}={value}\0"), []
    for pid in sorted(set(psutil.pids()) - {os.getpid()}):
        # Tests poll this, and psutil takes several times as long to parse each environment.
        with suppress(OSError, psutil.Error), open(f"/proc/{pid}/environ", "rb", buffering=0) as environment:
            if entry in b"\0" + environment.read():
                found.append(psutil.Process(pid))
    return found


class Site:
    """The folders, policy file and processes of one test. The fixture `site` provides it."""

    def __init__(self, folder):
        self.folder = folder
        self.memory = Path(tempfile.mkdtemp(prefix="tierctl-test-", dir="/dev/shm"))
        self.policy_file = folder / "run.yaml"

    def policy(self, save=None, run="run", timezone="UTC", **tiers):
        """Writes the policy, with one keyword per tier, such as `nvme={"keep": {"last": 2}}`.

        The tiers host, nvme, lustre and archive get a driver and a path. `"faulty": True` enables `fault`.
        """
        entries = []
        for name, settings in (tiers or {name: {} for name in DRIVERS}).items():
            entry = {"name": name, "driver": DRIVERS.get(name), "path": str(self.root(name)), **settings}
            if entry.pop("faulty", False):
                self._faults(name).mkdir(parents=True, exist_ok=True)
                entry |= {"driver": f"faulty-{entry['driver']}", "faults": str(self._faults(name))}
            entries.append(entry)
        data = {"run": run, "timezone": timezone, "save": save or {}, "tiers": entries}
        self.policy_file.write_text(yaml.safe_dump(data, sort_keys=False))
        return self.policy_file

    def root(self, tier):
        return self.memory / "host" if tier == "host" else self.folder / tier

    def copies(self, tier, step=None):
        """Returns the folders of the sealed copies, as the file system shows them."""
        pattern = "step-*" if step is None else f"step-{step:08d}-*"
        return sorted(path.parent for path in self.root(tier).glob(f"*/{pattern}/manifest.json"))

    def steps(self, tier):
        return [int(copy.name.split("-")[1]) for copy in self.copies(tier)]

    def flip(self, tier, step, name="part-00000.safetensors", at=-1):
        """Damages one byte of every copy of that step on the tier."""
        copies = self.copies(tier, step)
        assert copies
        for copy in copies:
            with open(copy / name, "r+b") as file:
                place = file.seek(at, os.SEEK_END if at < 0 else os.SEEK_SET)
                os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, place)[0] ^ 1]), place)

    def wipe(self, *tiers):
        """Waits for the test's processes to end, and then deletes these tiers' folders."""
        self.wait_for_processes()
        for tier in tiers:
            shutil.rmtree(self.root(tier), ignore_errors=True)

    def fault(self, tier, effect, on="*", name="*", node="*"):
        return Fault(self._faults(tier), effect, on, name, node)

    def cli(self, *arguments, status=0, policy=True, fresh=False, **options):
        """Runs the real command, and checks its exit status and that it shows no traceback.

        The command forks from a server. With `fresh`, or with options other than `cwd` and `env`, it is a new
        interpreter.
        """
        command, options = self.command(*arguments, policy=policy), {"cwd": self.folder, **options}
        if fresh or options.keys() - {"cwd", "env"}:
            options.setdefault("stdin", subprocess.DEVNULL)
            done = subprocess.run(command, capture_output=True, text=True, timeout=150, **options)
        else:
            done = run_command(command[3:], **options)
        assert done.returncode == status and "Traceback" not in done.stderr, done.stdout + done.stderr
        return done

    def command(self, *arguments, policy=True):
        chosen = ["-c", self.policy_file] if policy else []
        return [sys.executable, "-m", "tierctl", *map(str, [*chosen, *arguments])]

    def start(self, *arguments, **options):
        """Starts the command in a fork, and returns its `Popen`."""
        return forking.Popen(self.command(*arguments), **options)

    def json(self, *arguments, **options):
        return json.loads(self.cli(*arguments, "--json", **options).stdout)

    def spawn(self, program, *arguments, forked=False, **options):
        """Starts Python on that text, with the policy's path in `sys.argv[1]` and a pipe for stdout.

        With `forked`, the program forks from the server that has imported torch and tierctl.
        """
        command = [
            sys.executable,
            "-u",
            "-c",
            textwrap.dedent(program),
            self.policy_file,
            *map(str, arguments),
        ]
        options = {"stdout": subprocess.PIPE, "text": True, **options}
        return (
            forking.Popen(command, torch=True, **options) if forked else subprocess.Popen(command, **options)
        )

    def run(self, program, *arguments, status=0, **options):
        """Runs `spawn` to the end, checks the exit status, and returns what the program printed."""
        with self.spawn(program, *arguments, **options) as process:
            output = process.communicate(timeout=150)[0]
        assert process.returncode == status, output
        return output

    def processes(self):
        """Returns this test's running movers, commands and programs, but not its forked ranks."""
        return processes_with(MARKER, self.folder)

    def wait_for_processes(self):
        wait_for(lambda: not self.processes(), "the test's processes to end")

    def close(self):
        def all_are_killed():
            left = self.processes()
            for process in left:
                with suppress(psutil.Error):
                    process.kill()
            return not left

        wait_for(all_are_killed, "the test's processes to die")
        shutil.rmtree(self.memory)

    def _faults(self, tier):
        return self.folder / "faults" / tier
