"""Writes an image of a tier's disk into a folder, and checks what tierctl finds there."""

import os
import shutil
from functools import cache
from itertools import count

import yaml

import tierctl
from tierctl.engine.operations.context import CommandContext
from tierctl.engine.operations.verify import verify
from tierctl.engine.storage.journal import page_names, read_page
from tierctl.engine.storage.run import Run
from tierctl.policies.config.load import load_policy
from tierctl.tiers import layout
from tierctl.tiers.format.marks import Finish, Pin, Start

TIER_FOLDER = "checkpoints"
"""The folder of each tier on its disk. tierctl has to create it."""


class PromiseBroken(Exception):
    """A promise does not hold after a power cut."""


class Inspector:
    """Opens disk images with tierctl. `folder` should be in memory, because there are thousands."""

    def __init__(self, folder):
        self._folder = folder
        self._numbers = count()
        self._stored = cache(self._store)
        self.observations = cache(self._observe)

    def latest(self, images):
        """Returns what `tierctl.load` gives after a reboot, which has emptied the memory tier."""
        tiers = [{"name": "host", "driver": "memory", "path": str(self._folder / "empty")}]
        tiers += [self._write_image(name, image) for name, image in images.items()]
        return tierctl.load({"run": "run", "tiers": tiers})

    def _observe(self, name, image):
        """Returns statements such as "nvme has step 2". Raises PromiseBroken if the tier shows damage."""
        run = Run(load_policy({"run": "run", "tiers": [self._write_image(name, image)]}))
        tier, context = run.tiers[name], CommandContext(run, dry_run=True)
        listing, marks = context.inventory[name], context.inventory.marks
        problems = [f.detail for f in verify(context, None, [name], repair=False) if f.state != "ok"]
        problems += context.failures
        problems += [
            f"the journal's {page} is torn" for page in page_names(tier) if not read_page(tier, page)
        ]
        has_policy = os.path.exists(tier.locate(layout.POLICY))
        if has_policy and not _is_policy(tier.read(layout.POLICY)):
            problems.append("the stored policy is torn")
        started = {start.generation for start in marks.of(Start)}
        problems += [
            f"{id} lacks its job's mark" for id in listing.copies if layout.parse_id(id)[1][0] not in started
        ]
        problems += [f"{id} is gone" for id in listing.lost_components]
        problems += [f"{id} is not sealed, but its checkpoint is" for id in listing.unsealed_weights]
        if problems:
            raise PromiseBroken("; ".join(problems))
        found = [
            *(f"step {copy.step}" for copy in listing.copies.values()),
            *(f"weights {copy.step}" for copy in listing.weights.values()),
            *(f"pin {pin.label}" for pin in marks.of(Pin)),
            *("a hold" for lease in listing.leases if lease.purpose == "hold"),
            *("the job's end" for _ in marks.of(Finish)),
            *["the policy"] * has_policy,
        ]
        return frozenset(f"{name} has {what}" for what in found)

    def _write_image(self, name, image):
        """Writes the image into a folder, and returns the tier's entry for a policy."""
        disk = self._folder / name
        shutil.rmtree(disk, ignore_errors=True)
        disk.mkdir()
        for path, content in sorted(image, key=lambda entry: entry[0]):
            if content is None:
                os.mkdir(f"{disk}/{path}")
            else:
                os.link(self._stored(content), f"{disk}/{path}")
        return {"name": name, "driver": "shared", "path": str(disk / TIER_FOLDER)}

    def _store(self, content):
        path = self._folder / f"content-{next(self._numbers)}"
        path.write_bytes(content)
        return path


def _is_policy(data):
    try:
        return bool(load_policy(yaml.safe_load(data) or {}))
    except (yaml.YAMLError, tierctl.Error):
        return False
