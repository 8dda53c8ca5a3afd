"""Makes a first policy from what is mounted on this machine."""

import getpass
import hashlib
import os
import re
import shutil
from concurrent.futures import wait
from functools import partial
from typing import NamedTuple

import yaml

from tierctl.policies.config.load import load_policy
from tierctl.tiers.drivers.mounts import DISK_TYPES, MEMORY_TYPES, NETWORK_TYPES, Mount
from tierctl.tiers.util.threads import spawn

_SYSTEM = re.compile(r"/(boot|etc|usr|var|snap|run|proc|sys|dev|opt)(/|$)|/$")

_TEMPLATE = """\
# Where this run's checkpoints go, and which of them stay. "tierctl check" tries it out.
run: {run}
save:
  every: 30m          # when ckpt.due(step) says yes; or "500 steps"
  on_signal: SIGTERM  # a preemption: ckpt.due says yes, and the loop ends with "if ckpt.stopping: break"
tiers:                # fastest first
{memory}{disk}{shared}
  # An archive, which "tierctl archive" fills each night. Credentials come from the environment.
  # - name: archive
  #   driver: s3
  #   path: s3://bucket/checkpoints
  #   promote: nightly
  #   keep: {{daily: 30}}
"""
_MEMORY = """\
  # Each save lands here, and survives a crash of the trainer. Give it room for two checkpoints:
  # by default it takes up to half of this file system, or say "capacity: 80GB".
  - name: host
    driver: memory
    path: {path}

"""
_DISK = """\
  # A disk of this node.
  - name: disk
    driver: local
    path: {path}
    keep: {{last: {last}}}

"""
_SHARED = """\
  # A file system that all nodes see, so that checkpoints outlive a node.
  - name: shared
    driver: {driver}
    path: {path}
    keep: {{last: 3, daily: 7}}
"""


class Places(NamedTuple):
    memory: str | None
    disk: str | None
    shared: str | None
    shared_driver: str = "shared"


def choose_places(mounts: list[Mount], folder: str) -> Places:
    """`folder` is where the policy will lie, and where checkpoints go if there is nowhere better."""
    user = _user()
    # Two projects may give their runs one name, and must not then find each other's checkpoints.
    project = hashlib.sha256(os.fsencode(os.path.realpath(folder))).hexdigest()[:8]
    probes = {
        mount: spawn(partial(_writable_folder, mount, folder, user)) for mount in mounts if _is_storage(mount)
    }
    wait(probes.values(), timeout=3)  # A dead mount is no place to choose.
    usable = {mount: found for mount, probe in probes.items() if probe.done() and (found := probe.result())}

    def best(kinds: frozenset[str]) -> Mount | None:
        def rank(mount: Mount) -> tuple[bool, int]:
            return "nvme" in mount.device or mount.type == "lustre", usable[mount][1]

        return max((mount for mount in usable if mount.type in kinds), key=rank, default=None)

    def folder_on(chosen: Mount | None) -> str | None:
        if chosen is None:
            return None
        # A level of its own below the mount point, whose absence tells that the tier is not mounted.
        separator = "-" if chosen.type in MEMORY_TYPES else "/"
        return os.path.join(usable[chosen][0], f"tierctl-{user}{separator}{project}")

    network = best(NETWORK_TYPES)
    disk, shared = folder_on(best(DISK_TYPES)), folder_on(network)
    driver = "lustre" if network and network.type == "lustre" else "shared"
    return Places(folder_on(best(MEMORY_TYPES)), disk if disk or shared else "checkpoints", shared, driver)


def starter_policy(run: str | None, folder: str, places: Places) -> str:
    """Raises PolicyError for a name that cannot be a run's."""
    name = (
        re.sub(r"[^\w.-]+", "-", os.path.basename(folder)).strip(".-")[:50] or "run" if run is None else run
    )
    shared = _SHARED.format(driver=places.shared_driver, path=_quoted(places.shared or "/shared/checkpoints"))
    text = _TEMPLATE.format(
        run=_quoted(name),
        memory=_MEMORY.format(path=_quoted(places.memory)) if places.memory else "",
        disk=_DISK.format(path=_quoted(places.disk), last=2 if places.shared else 3) if places.disk else "",
        shared=shared if places.shared else re.sub(r"(?m)^  (?!#)", "  # ", shared),
    )
    load_policy(yaml.safe_load(text))
    return text


def _is_storage(mount: Mount) -> bool:
    if mount.type in MEMORY_TYPES:
        return mount.path == "/dev/shm"
    return mount.type in DISK_TYPES | NETWORK_TYPES and not _SYSTEM.match(mount.path)


def _writable_folder(mount: Mount, folder: str, user: str) -> tuple[str, int] | None:
    """A folder on that mount in which this user may write, and the bytes that are free there."""
    known = [path for path in (folder, os.path.expanduser("~")) if f"{path}/".startswith(f"{mount.path}/")]
    for path in [os.path.join(mount.path, user), *known, mount.path]:
        if os.path.isdir(path) and os.access(path, os.W_OK | os.X_OK):
            try:
                return path, shutil.disk_usage(path).free
            except OSError:
                return None
    return None


def _user() -> str:
    try:
        return getpass.getuser().replace("/", "-")
    except (KeyError, OSError):  # A container's user may have no name.
        return str(os.getuid())


def _quoted(text: str) -> str:
    dumped = yaml.safe_dump(text.replace("$", "$$"), allow_unicode=True, width=10_000)
    return dumped.removesuffix("...\n").strip()
