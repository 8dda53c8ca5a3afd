"""Lists the copies on the tiers and finds damaged files, without using any of tierctl's code."""

import hashlib
import json
import os
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import psutil
from botocore.exceptions import ClientError

from soak.cluster import NODES, RANKS
from soak.trainer import NAN_METRIC
from support.s3 import bucket_of

_IN_COPY = re.compile(r"((?:step|weights|base)-[^/]+)/(?:manifest\.json|.*part-\d+\.(?:json|safetensors))")
_DELETE_LEASE = re.compile(r"leases/(.+)_delete_\d+_\w+-(\d+)_\w+")
_PART = re.compile(r"part-(\d+)\.(?:json|safetensors)$")


@dataclass(frozen=True)
class Location:
    """A tier, with the node if each node has its own."""

    tier: str
    node: str | None = None

    def __str__(self):
        return self.tier + (f" of {self.node}" if self.node else "")


@dataclass(frozen=True)
class Copy:
    """A sealed copy of a checkpoint, as one scan found it."""

    id: str
    location: Location
    files: tuple
    """The paths of its files and of its components' files, relative to the run's folder."""
    good_parts: frozenset
    is_damaged: bool
    is_diverged: bool

    @property
    def step(self):
        return int(self.id.split("-")[1])


class Folder:
    """The run's files on a file system."""

    def __init__(self, path):
        self.path, self._fingerprints = path, {}

    def names(self):
        skip = len(str(self.path)) + 1
        return [
            os.path.join(folder, name)[skip:] for folder, _, names in os.walk(self.path) for name in names
        ]

    def read(self, name):
        return (self.path / name).read_bytes()

    def fingerprint(self, name):
        found = os.stat(f"{self.path}/{name}")
        key = name, found.st_ino, found.st_mtime_ns
        if key not in self._fingerprints:
            self._fingerprints[key] = hashlib.sha1(self.read(name)).hexdigest()
        return self._fingerprints[key]

    def flip(self, name, random):
        """Flips one random bit of the file."""
        path = Path(self.path / name)
        with open(path, "r+b") as file:
            at = random.randrange(path.stat().st_size)
            file.seek(at)
            byte = file.read(1)[0]
            file.seek(at)
            file.write(bytes([byte ^ 1 << random.randrange(8)]))
        self._fingerprints = {key: known for key, known in self._fingerprints.items() if key[0] != name}
        return True


class Bucket:
    """The run's objects in the S3 bucket."""

    _PREFIX = "ckpt/run/"

    def __init__(self, client, tier):
        self._client, self._bucket, self._tags = client, bucket_of(tier), {}

    def names(self):
        pages = self._client.get_paginator("list_objects_v2").paginate(Bucket=self._bucket)
        items = (item for page in pages for item in page.get("Contents", ()))
        self._tags = {item["Key"].removeprefix(self._PREFIX): item["ETag"] for item in items}
        return list(self._tags)

    def read(self, name):
        return self._client.get_object(Bucket=self._bucket, Key=self._PREFIX + name)["Body"].read()

    def fingerprint(self, name):
        return self._tags[name]

    def flip(self, name, random):
        """Flips one random bit of the object. Returns False if a request in flight has deleted it."""
        where = {"Bucket": self._bucket, "Key": self._PREFIX + name}
        try:
            data = bytearray(self.read(name))
            data[random.randrange(len(data))] ^= 1 << random.randrange(8)
            self._tags[name] = self._client.put_object(**where, Body=data, IfMatch=self._tags[name])["ETag"]
        except ClientError:
            return False
        return True


class TierScanner:
    """Scans all tiers.

    A file is good if it has the bytes that it had in the first scan. A manifest is good unless it has the
    bytes that `flip` gave it.
    """

    def __init__(self, cluster):
        site = cluster.site
        self.stores = {
            **{Location(t, n): Folder(site.root(t) / n / "run") for t in ("host", "nvme") for n in NODES},
            Location("lustre"): Folder(site.root("lustre") / "ckpt" / "run"),
            Location("archive"): Bucket(cluster.s3.client, cluster.bucket),
        }
        self._has_components = cluster.has_components
        self._first_seen = {}
        self._flipped = set()
        self._manifests = {}
        self.being_deleted = set()
        """The checkpoints of which a live process was deleting a copy at the last `scan`."""

    def scan(self):
        """Returns every sealed copy."""
        self.being_deleted = set()
        return [copy for location in self.stores for copy in self._copies(location)]

    def flip(self, copy, path, random):
        store = self.stores[copy.location]
        if done := store.flip(path, random):
            self._flipped.add(store.fingerprint(path))
        return done

    def sealed_files(self, location):
        """Returns the paths that belong to a sealed checkpoint or to sealed weights."""
        return {
            path for files in self._sealed(location, self.stores[location].names()).values() for path in files
        }

    def _sealed(self, location, names):
        """Maps the id of each sealed folder to its files. Fails if one lacks a component."""
        folders, sealed = defaultdict(list), {}
        for match in filter(None, map(_IN_COPY.fullmatch, names)):
            folders[match[1]].append(match[0])
        for id in [id for id, files in folders.items() if f"{id}/manifest.json" in files]:
            manifest, needed = self._manifest(location, id), {id}
            if location.tier != "host":  # In memory, a copy has all its sections.
                needed |= {manifest["base"]["id"]} if "base" in manifest else set()
                needed |= {f"weights-{id.partition('-')[2]}"} if "weights" in manifest else set()
            assert needed <= folders.keys(), f"{id} on {location} lacks {needed - folders.keys()}"
            sealed[id] = sorted(path for folder in needed for path in folders[folder])
        return sealed

    def _copies(self, location):
        names = self.stores[location].names()
        leases = filter(None, map(_DELETE_LEASE.fullmatch, names))
        self.being_deleted |= {lease[1] for lease in leases if psutil.pid_exists(int(lease[2]))}
        for id, files in self._sealed(location, names).items():
            if id.startswith("step-"):
                bad = {path for path in files if not self._is_good(location, path)}
                parts = frozenset() if f"{id}/manifest.json" in bad else _intact_parts(files, bad)
                has_diverged = NAN_METRIC in self._manifest(location, id)["metrics"]
                yield Copy(id, location, tuple(files), parts, bool(bad), has_diverged)

    def _manifest(self, location, id):
        """The first manifest seen of that checkpoint or weights. It is cached before a fault can flip it."""
        if id not in self._manifests:
            self._manifests[id] = json.loads(self.stores[location].read(f"{id}/manifest.json"))
        return self._manifests[id]

    def _is_good(self, location, path):
        seen = self.stores[location].fingerprint(path)
        if path.endswith(
            "manifest.json"
        ):  # It differs from tier to tier, and changes when replicas are added.
            return seen not in self._flipped
        is_joined = location.tier == "host" and self._has_components
        return seen == self._first_seen.setdefault((location.tier == "archive", is_joined, path), seen)


def _intact_parts(files, bad):
    """Returns the numbers of the parts whose record and data both exist and are not in `bad`."""

    def parts(names):
        return {int(match[1]) for match in map(_PART.search, names) if match}

    records = parts(name for name in files if name.endswith(".json"))
    return frozenset(records & parts(name for name in files if name.endswith(".safetensors")) - parts(bad))


def recoverable(copies):
    """Maps id to step for each checkpoint that has not diverged and has each part intact in some copy."""
    parts = defaultdict(set)
    for copy in copies:
        if not copy.is_diverged:
            parts[copy.id, copy.step] |= copy.good_parts
    return dict(key for key, found in parts.items() if len(found) == len(RANKS))
