"""Puts an image of a tier's disk into a folder, and asks the product what it finds there."""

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
"""Each tier lies in this folder of its disk, which the product has to make."""


class Broken(Exception):
    """A promise does not hold after a power cut."""


class Inspector:
    """`folder` should lie in memory: thousands of images pass through it."""

    def __init__(self, folder):
        self._folder = folder
        self._numbers = count()
        self._stored = cache(self._store)
        self.facts = cache(self._facts)

    def latest(self, images):
        """What `tierctl.load` gives after a reboot, which has emptied the memory tier."""
        tiers = [{"name": "host", "driver": "memory", "path": str(self._folder / "empty")}]
        tiers += [self._materialise(name, image) for name, image in images.items()]
        return tierctl.load({"run": "run", "tiers": tiers})

    def _facts(self, name, image):
        """Such as "nvme has step 2". Raises Broken if anything that the tier shows is not whole."""
        run = Run(load_policy({"run": "run", "tiers": [self._materialise(name, image)]}))
        tier, operator = run.tiers[name], CommandContext(run, dry_run=True)
        listing, marks = operator.inventory[name], operator.inventory.marks
        problems = [f.detail for f in verify(operator, None, [name], repair=False) if f.state != "ok"]
        problems += operator.failures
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
        if problems:
            raise Broken("; ".join(problems))
        found = [
            *(f"step {copy.step}" for copy in listing.copies.values()),
            *(f"pin {pin.label}" for pin in marks.of(Pin)),
            *("a hold" for lease in listing.leases if lease.purpose == "hold"),
            *("the job's end" for _ in marks.of(Finish)),
            *["the policy"] * has_policy,
        ]
        return frozenset(f"{name} has {what}" for what in found)

    def _materialise(self, name, image):
        """Returns the tier's entry for a policy."""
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
