"""The steps of the demo. It runs real trainers and real commands on four tiers in temporary folders."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from subprocess import PIPE, STDOUT
from typing import Any

import yaml

from tierctl.engine.storage.locate import open_run
from tierctl.errors import Error
from tierctl.tools.render import line

STEPS = 60


@dataclass
class Outcome:
    """What one run of the trainer reported."""

    steps: dict[int, tuple[float, str]] = field(default_factory=dict)
    """The loss of each step, and a hash of the weights after it."""
    resumed_from: str | None = None


def run_demo() -> None:
    memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with (
        tempfile.TemporaryDirectory(prefix="tierctl-demo-") as folder,
        tempfile.TemporaryDirectory(prefix="tierctl-demo-", dir=memory) as host,
    ):
        _Demo(Path(folder), Path(host) / "host").run()


class _Demo:
    """Writes the policy, starts and kills the trainer, and prints what happens."""

    def __init__(self, folder: Path, host: Path) -> None:
        self.paths = {"host": host} | {name: folder / name for name in ("nvme", "lustre", "archive")}
        self.policy = folder / "run.yaml"
        tiers: list[dict[str, Any]] = [
            {"name": "host", "driver": "memory"},
            {"name": "nvme", "driver": "local", "keep": {"last": 2}},
            {"name": "lustre", "driver": "shared", "keep": {"last": 3}},
            {"name": "archive", "driver": "shared", "promote": "nightly", "keep": {"daily": 7}},
        ]
        tiers = [tier | {"path": str(self.paths[tier["name"]]).replace("$", "$$")} for tier in tiers]
        self.policy.write_text(yaml.safe_dump({"run": "demo", "save": {"every": "10 steps"}, "tiers": tiers}))
        self._seen: set[tuple[str, str]] = set()

    def run(self) -> None:
        line("Four tiers: host (memory), nvme, lustre and archive. The last three are just folders here.")
        _heading(f"1. For comparison, train {STEPS} steps without stopping or saving")
        control = self._train()
        line(f"   the loss goes from {control.steps[1][0]:.4f} to {control.steps[STEPS][0]:.4f}")

        _heading("2. Train with a save every 10 steps, and crash")
        self._train(halt=25)
        self._command("ls")

        _heading("3. Restart, and crash again")
        _compare(self._train(halt=45), control, "host")

        _heading("4. Run the nightly job, then lose every tier but the archive")
        self._command("archive")
        for name in ("host", "nvme", "lustre"):
            shutil.rmtree(self.paths[name])
        self._command("ls")

        _heading("5. Restart on the empty machine, and finish")
        _compare(self._train(halt=0), control, "archive")
        self._command("verify", "latest")
        _heading("Both resumed runs are bit-equal to the one that never stopped.")

    def _train(self, halt: int | None = None) -> Outcome:
        """Runs the trainer and kills it at step `halt`. With 0 it finishes; with None it also never saves."""
        saving = [] if halt is None else [str(self.policy), str(halt)]
        command = [sys.executable, "-m", "tierctl.tools.demo.trainer", str(STEPS), *saving]
        outcome, other_output = Outcome(), []
        with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=STDOUT, text=True) as job:
            assert job.stdout
            try:
                for text in job.stdout:  # The mover shares the pipe, so it closes only when both have exited.
                    if not text.startswith("{"):
                        other_output.append(text)
                    elif self._handle(json.loads(text), outcome):
                        job.kill()
                    self._show_new_copies()
            finally:
                job.kill()
                job.stdout.read()
        self._show_new_copies()
        if max(outcome.steps, default=0) != (halt or STEPS):
            raise Error(f"the demo's trainer failed:\n{''.join(other_output[-20:])}")
        for text in other_output:
            line(f"   {text.rstrip()}")
        return outcome

    def _handle(self, message: dict[str, Any], outcome: Outcome) -> bool:
        """Records or prints one message of the trainer. Returns whether the trainer is ready to be killed."""
        if "trained" in message:
            outcome.steps[message["trained"]] = message["loss"], message["weights"]
        elif "restored" in message:
            outcome.resumed_from = message["tier"]
            line(f"   restored step {message['restored']} from {message['tier']}")
        elif "saved" in message:
            stall = f"training paused for {message['stall'] * 1000:.1f} ms"
            line(f"   step {message['saved']}: loss {message['loss']:.4f}, saved; {stall}")
        else:
            line(f"   step {message['halted']}: SIGKILL; the mover keeps running, and finishes its copies")
        return "halted" in message

    def _show_new_copies(self, quietly: bool = False) -> None:
        inventory = open_run(self.policy).list_tiers()
        for id, checkpoint in inventory.checkpoints.items():
            for tier in inventory.holders(id):
                if (id, tier) not in self._seen and not quietly:
                    line(f"      step {checkpoint.step} is sealed on {tier}")
                self._seen.add((id, tier))

    def _command(self, *arguments: str) -> None:
        line(f"   $ tierctl -c run.yaml {' '.join(arguments)}")
        command = [sys.executable, "-m", "tierctl", "-c", self.policy.name, *arguments]
        done = subprocess.run(command, cwd=self.policy.parent, capture_output=True, text=True)
        for text in (done.stdout + done.stderr).splitlines():
            line(f"   {text}")
        if done.returncode:
            raise Error(f"tierctl {arguments[0]} failed in the demo")
        self._show_new_copies(quietly=True)


def _heading(text: str) -> None:
    line()
    line(text)


def _compare(resumed: Outcome, control: Outcome, tier: str) -> None:
    if resumed.resumed_from != tier:
        raise Error(f"the demo should have resumed from {tier}, but resumed from {resumed.resumed_from}")
    if differing := [step for step, result in resumed.steps.items() if result != control.steps[step]]:
        raise Error(f"after resuming from {tier}, step {differing[0]} differs from the uninterrupted run")
    line(f"   steps {min(resumed.steps)} to {max(resumed.steps)}: losses and weights are bit-equal to run 1")
