"""Generates the policy that `tierctl init` writes, from the mounts of this machine."""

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
from tierctl.tiers.util.log import ignoring
from tierctl.tiers.util.threads import spawn

_SYSTEM_MOUNT = re.compile(r"/(boot|etc|usr|var|snap|run|proc|sys|dev|opt)(/|$)|/$")

_TEMPLATE = """\
# Where this run's checkpoints are stored, and which are kept. Test it with "tierctl check".
run: {run}
save:
{interval}
  on_signal: SIGTERM  # on a preemption ckpt.due is true; leave the loop with "if ckpt.stopping: break"
tiers:                # fastest first
{memory}{disk}{shared}
  # An archive, which "tierctl archive" fills each night. Credentials come from the environment.
  # - name: archive
  #   driver: s3
  #   path: s3://bucket/checkpoints
  #   promote: nightly
  #   keep: {{daily: 30}}
"""
_FIXED_INTERVAL = '  every: 30m          # how often ckpt.due(step) is true; or "500 steps"'
_AUTOMATIC_INTERVAL = """\
  every: auto         # ckpt.due(step) is true every few minutes while saves are quick; or "3m", "500 steps"
  mtbf: 3h            # the mean time between failures; "tierctl status" shows the one seen so far
  min_interval: 3m
  max_interval: 30m"""
_MEMORY = """\
  # Each save is written here first, and survives a crash of the trainer. It needs room for {room}.
  # By default it uses up to half of this file system; to change that, add "capacity: 80GB".
  - name: host
    driver: memory
    path: {path}
{replicas}
"""
_ROOM_WITH_REPLICAS = """four times
  # this node's share: two checkpoints with their replicas. With less, every save also goes to the disk"""
_REPLICAS = """\
    replicas: 2       # another node has each node's share too, so that a lost node costs only minutes
"""
_DISK = """\
  # A disk of this node. It takes 48 checkpoints a day, which for 80 GB on a node is one write of a whole
  # 3.84 TB drive. "tierctl size --flash disk=3.84TB" shows this wear, and the goodput, for your run.
  - name: disk
    driver: local
    path: {path}
{every}    keep: {{last: {last}}}

"""
_SHARED = """\
  # A file system that all nodes see, so that checkpoints outlive a node.
  - name: shared
    driver: {driver}
    path: {path}
{every}    keep: {{last: 3, daily: 7}}
"""


class TierPaths(NamedTuple):
    """The path for each kind of tier, or None if this machine has no mount for it."""

    memory: str | None
    disk: str | None
    shared: str | None
    shared_driver: str = "shared"


def choose_paths(mounts: list[Mount], folder: str) -> TierPaths:
    """Chooses a path on the best mount of each kind.

    `folder` will hold the policy. If no disk or shared mount is usable, the disk tier is stored there too.
    """
    user = _user()
    # Two projects may give their runs the same name, and must not find each other's checkpoints.
    project = hashlib.sha256(os.fsencode(os.path.realpath(folder))).hexdigest()[:8]
    candidates = filter(_is_storage, mounts)
    probes = {mount: spawn(partial(_writable_folder, mount, folder, user)) for mount in candidates}
    wait(probes.values(), timeout=3)  # A mount that does not answer is left out.
    usable = {mount: found for mount, probe in probes.items() if probe.done() and (found := probe.result())}

    def best(kinds: frozenset[str]) -> Mount | None:
        def preference(mount: Mount) -> tuple[bool, int]:
            return "nvme" in mount.device or mount.type == "lustre", usable[mount][1]

        return max((mount for mount in usable if mount.type in kinds), key=preference, default=None)

    def folder_on(chosen: Mount | None) -> str | None:
        if chosen is None:
            return None
        # On a disk, add a level below the mount point: its absence shows that the tier is not mounted.
        separator = "-" if chosen.type in MEMORY_TYPES else "/"
        return os.path.join(usable[chosen][0], f"tierctl-{user}{separator}{project}")

    network = best(NETWORK_TYPES)
    disk, shared = folder_on(best(DISK_TYPES)), folder_on(network)
    driver = "lustre" if network and network.type == "lustre" else "shared"
    return TierPaths(folder_on(best(MEMORY_TYPES)), disk if disk or shared else "checkpoints", shared, driver)


def starter_policy(run: str | None, folder: str, paths: TierPaths, *, cluster: bool = False) -> str:
    """Returns the text of the policy. Raises PolicyError if `run` is not a valid name.

    A `cluster` fails often, so it saves to replicated memory every few minutes, and to other tiers less.
    """
    is_frequent = cluster and paths.memory is not None

    def every(interval: str) -> str:
        return f"    every: {interval}\n" * is_frequent

    default_name = re.sub(r"[^\w.-]+", "-", os.path.basename(folder)).strip(".-")[:50] or "run"
    memory = _MEMORY.format(
        path=_quoted(paths.memory or ""),
        room=_ROOM_WITH_REPLICAS if is_frequent else "two checkpoints",
        replicas=_REPLICAS * is_frequent,
    )
    disk = _DISK.format(path=_quoted(paths.disk or ""), every=every("30m"), last=2 if paths.shared else 3)
    shared = _SHARED.format(
        driver=paths.shared_driver,
        path=_quoted(paths.shared or "/shared/checkpoints"),
        every=every("1h" if paths.disk else "30m"),
    )
    text = _TEMPLATE.format(
        run=_quoted(default_name if run is None else run),
        interval=_AUTOMATIC_INTERVAL if is_frequent else _FIXED_INTERVAL,
        memory=memory if paths.memory else "",
        disk=disk if paths.disk else "",
        shared=shared if paths.shared else re.sub(r"(?m)^  (?!#)", "  # ", shared),
    )
    load_policy(yaml.safe_load(text))
    return text


def _is_storage(mount: Mount) -> bool:
    if mount.type in MEMORY_TYPES:
        return mount.path == "/dev/shm"
    return mount.type in DISK_TYPES | NETWORK_TYPES and not _SYSTEM_MOUNT.match(mount.path)


def _writable_folder(mount: Mount, folder: str, user: str) -> tuple[str, int] | None:
    """Returns a folder on that mount in which this user may write, and its free bytes."""
    known = [path for path in (folder, os.path.expanduser("~")) if f"{path}/".startswith(f"{mount.path}/")]
    for path in [os.path.join(mount.path, user), *known, mount.path]:
        if os.path.isdir(path) and os.access(path, os.W_OK | os.X_OK):
            with ignoring(OSError, doing=f"asking for the free space of {path}"):
                return path, shutil.disk_usage(path).free
            break
    return None


def _user() -> str:
    try:
        return getpass.getuser().replace("/", "-")
    except (KeyError, OSError):  # A container's user may have no name.
        return str(os.getuid())


def _quoted(text: str) -> str:
    """Returns `text` as a YAML scalar, with "$" escaped so that the policy does not expand it."""
    dumped = yaml.safe_dump(text.replace("$", "$$"), allow_unicode=True, width=10_000)
    return dumped.removesuffix("...\n").strip()
