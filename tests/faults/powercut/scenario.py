"""Records a sequence of real commands, and checks what they promised at every possible power cut."""

import re
import sys
import textwrap
from collections import defaultdict
from itertools import product
from typing import NamedTuple

import yaml
from faults.powercut.disk import Disk
from faults.powercut.inspection import TIER_FOLDER, Inspector, PromiseBroken
from faults.powercut.replay import ACKNOWLEDGED, Replay, Step
from faults.powercut.strace import record

_PRELUDE = f"""
import os, sys

def acknowledge(label):
    os.access({ACKNOWLEDGED!r} + label, os.F_OK)
"""


class Promise(NamedTuple):
    """What must survive a power cut, and what must stay deleted.

    Each entry is an observation of the `Inspector`, or several with " or " between them.
    """

    kept: frozenset[str] = frozenset()
    gone: frozenset[str] = frozenset()

    @property
    def step(self):
        """The lowest step that a restore may return."""
        choices = (re.findall(r"step (\d+)", entry) for entry in self.kept)
        return max((min(map(int, steps)) for steps in choices if steps), default=0)

    def check(self, observations):
        for entry in self.kept:
            if observations.isdisjoint(entry.split(" or ")):
                raise PromiseBroken(f'"{entry}" was promised, but only this is true: {sorted(observations)}')
        if back := self.gone & observations:
            raise PromiseBroken(f'"{min(back)}" is true again, after its deletion was acknowledged')


class Scenario:
    """A recording of commands, with the promises that hold from each acknowledgement on.

    Every tier but the memory tier has its own disk, so syncing one does nothing for another.
    """

    def __init__(self, folder, memory, disks):
        self.folder = folder
        self.inspector = Inspector(memory)
        self._memory = memory
        self._disks = folder / "disks"
        self._replay = Replay(self._disks, disks)
        self._promises = {}
        self._last = Promise()
        for name in disks:
            (self._disks / name).mkdir(parents=True)

    def policy(self, save=None, **tiers):
        def path(name, driver):
            root = self._memory / name if driver == "memory" else self._disks / name / TIER_FOLDER
            return f"{'file://' * (driver == 'fsspec')}{root}"

        entries = [{"name": n, "path": path(n, tier["driver"]), **tier} for n, tier in tiers.items()]
        policy = {"run": "run", "save": save or {}, "tiers": entries}
        (self.folder / "run.yaml").write_text(yaml.safe_dump(policy))

    def run(self, program, status=0):
        """Records a Python program. The policy is `sys.argv[1]`, and it may call `acknowledge(label)`."""
        self._record(["-c", _PRELUDE + textwrap.dedent(program), self.folder / "run.yaml"], status)

    def tierctl(self, *arguments):
        """Records a command. Its exit is an acknowledgement, with the command's name as the label."""
        self._record(["-m", "tierctl", "-c", self.folder / "run.yaml", *arguments], 0)
        self.steps.append(arguments[0])

    def promise(self, label, *kept, gone=(), released=()):
        """Adds promises that hold from that acknowledgement on. Earlier ones stay unless `released`."""
        assert label in self.steps
        self._last = Promise(self._last.kept - {*released} | {*kept}, self._last.gone | {*gone})
        self._promises[label] = self._last

    @property
    def disks(self):
        """The model disks after the last step."""
        return self._replay.disks

    @property
    def steps(self):
        return self._replay.steps

    @property
    def syncs(self):
        """The indexes of the fsyncs in `steps`."""
        return [n for n, step in enumerate(self.steps) if isinstance(step, Step) and step.verb == "fsync"]

    def check(self, without=None):
        """Cuts the power after every step, and raises PromiseBroken if a promise fails.

        `without` is the index of an fsync to omit.
        Returns an example of each outcome: the promise then in force, and an image of each disk.
        """
        disks, promise, examples = defaultdict(Disk), Promise(), {}
        outcomes, stale = {}, set(self._replay.disks)
        omitted = None if without is None else self.steps[without]
        for index, step in enumerate(self.steps):
            if isinstance(step, str):
                promise = self._promises.get(step, promise)
            elif index != without:
                disks[step.disk].apply(step.change)
                stale.add(step.disk)
            if omitted and index < without:
                continue
            if omitted and disks[omitted.disk].is_synced(*omitted.change):
                break  # From here on, nothing differs from the whole trace.
            try:
                for name in stale:
                    images = disks[name].images_after_a_cut()
                    if omitted:  # This halves the work. The full trace shows that they are never read.
                        images = set(map(_without_temporaries, images))
                    outcomes[name] = {self.inspector.observations(name, image): image for image in images}
                stale.clear()
                for each in product(*(outcomes[name].items() for name in self._replay.disks)):
                    observations, images = zip(*each, strict=True)
                    promise.check(frozenset().union(*observations))
                    examples[promise, observations] = dict(zip(self._replay.disks, images, strict=True))
            except PromiseBroken as error:
                raise PromiseBroken(f'with a power cut after step {index}, "{step}": {error}') from None
        return [(promise, images) for (promise, _), images in examples.items()]

    def _record(self, arguments, status):
        self._replay.apply_calls(record([sys.executable, *arguments], self.folder / "trace", status))
        for name, disk in self._replay.disks.items():
            differences = disk.image() ^ _image_of(self._disks / name)
            assert not differences, f"the replay of {name} is wrong in {sorted(dict(differences))}"


def _without_temporaries(image):
    return frozenset(entry for entry in image if not entry[0].endswith(".tmp"))


def _image_of(folder):
    return {(str(p.relative_to(folder)), None if p.is_dir() else p.read_bytes()) for p in folder.rglob("*")}
