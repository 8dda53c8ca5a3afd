"""Describes the runs under stored/, and creates one: `python -m release.stored_run`, in tests/.

A stored run is never created again, and its description here never changes. A new format adds a run.
"""

import argparse
import collections
import datetime
import decimal
import fractions
import http
import os
import shutil
import sys
import tempfile
import uuid
from pathlib import Path, PurePosixPath

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import tierctl
from support.commands import write_folder
from support.ranks import results_of
from support.site import Site
from tierctl.tiers.format.document import FORMAT

STORED = Path(__file__).parent / "stored"
TIERS = {"lustre": {}, "archive": {"compress": "zstd", "promote": "manual", "training_access": False}}
FILES = {"config.json": b'{"layers": 1}\n', "shards/größe [1].bin": b"0123456789abcdef" * 4200, "run.sh": b""}
PLACEMENTS = {"rows": Shard(0), "columns": Shard(1), "copied": Replicate()}
Point = collections.namedtuple("Point", "x y")


def counting(start, *shape, dtype=torch.float32):
    """Returns small integers, which every release of torch represents exactly."""
    return ((torch.arange(int(np.prod(shape))) + start) % 64).reshape(shape).to(dtype)


def whole_tensors(step):
    """Returns the tensors of step 10, 20 or 30. At 10, each rank's part is large enough to compress."""
    rows = counting(step, 257 if step == 10 else 3, 128 if step == 10 else 4)
    return {"rows": rows, "columns": counting(step, 2, 5, dtype=torch.bfloat16), "copied": counting(step, 3)}


def own_values(step, rank):
    return {"position": step + rank, "noise": counting(rank, 2, dtype=torch.int64)}


def rank_state(step, *, blank=False):
    """Returns this rank's state at that step. With `blank`, it is a state to restore into."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    model = {
        name: distribute_tensor(tensor * (not blank), mesh, [PLACEMENTS[name]])
        for name, tensor in whole_tensors(step).items()
    }
    return {"model": model, "own": own_values(-1, 9) if blank else own_values(step, dist.get_rank())}


def plain_values():
    """Returns the plain values of step 25: one of each kind that a record can hold."""
    zone = datetime.timezone(datetime.timedelta(hours=2))
    return {
        "json": [None, True, 7, 0.25, "größe", (), {}],
        "numbers": (float("inf"), 1 << 300, 1j, decimal.Decimal("1.5"), fractions.Fraction(1, 3)),
        "keys": {1: "a", (2, "b"): "c"},
        "bytes": [b"\0\xff", bytearray(b"ab")],
        "sets": [{1}, frozenset({2})],
        "spans": [range(1, 9, 2), slice(1, None, 2)],
        "containers": [
            collections.deque([1], 3), collections.Counter("aa"), collections.defaultdict(list, a=[1]),
            collections.OrderedDict(a=1), Point(1, 2), argparse.Namespace(a=1),
        ],
        "names": [http.HTTPStatus.OK, PurePosixPath("a/b"), uuid.UUID(int=5)],
        "times": [
            datetime.datetime(2026, 1, 2, 3, tzinfo=zone), datetime.date(2026, 1, 2), datetime.time(3, 4),
            datetime.timedelta(1, 2),
        ],
        "numpy": [np.arange(6, dtype="<i2").reshape(2, 3), np.zeros((0, 2)), np.float32(1.5), np.dtype("u4")],
        "torch": [torch.float16, torch.device("cpu"), torch.Size([1, 2]), torch.zeros(0, 3)],
    }  # fmt: skip


def single_rank_state(*, blank=False):
    """Returns the state of step 25, in which two layers share a weight."""
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2, bias=False))
    model[1].weight = model[0].weight
    optim = torch.optim.SGD(model.parameters(), lr=1.0 if blank else 0.5, momentum=0.5)
    if blank:
        return {"model": model, "optim": optim, "plain": None, "packed": None, "gain": None}
    for index, parameter in enumerate(model.parameters()):
        parameter.data = counting(index, *parameter.shape)
        optim.state[parameter] = {"momentum_buffer": counting(index + 5, *parameter.shape)}
    packed = [torch.eye(2).to_sparse(), torch.eye(2).to_sparse_csr()]
    gain = torch.nn.Parameter(counting(3, 2))
    return {"model": model, "optim": optim, "plain": plain_values(), "packed": packed, "gain": gain}


def tuned_state(step, *, blank=False):
    """Returns the state of step 40, 50 or 60 in format 2. Its frozen weight is large enough to be a base."""
    model = torch.nn.Linear(1024, 260)
    model.weight.requires_grad_(False)
    if not blank:
        model.weight.data, model.bias.data = counting(0, 260, 1024), counting(step, 260)
    return {"model": model, "moments": counting(0 if blank else step + 1, 260)}


def copy_to(site, stored=STORED / "format-1", **tiers):
    """Copies a stored run to the site. A keyword for a tier adds to that tier's settings."""
    for tier in TIERS:
        shutil.copytree(stored / tier, site.root(tier))
    site.policy(**{name: settings | tiers.get(name, {}) for name, settings in TIERS.items()})


def _create_format_2(site):
    """Step 40 is reduced to its weights. Steps 50 and 60 are whole, and all three share a base."""
    tiers = {
        name: settings | {"compress": "zstd", "keep_weights": {"last": 3}} for name, settings in TIERS.items()
    }
    tiers["lustre"]["keep"] = {"last": 2}
    with tierctl.Checkpointer(site.policy({"incremental": True}, **tiers)) as ckpt:
        for step in (40, 50, 60):
            ckpt.save(step, tuned_state(step), metrics={"loss": 10 / step}).wait()
    site.cli("promote", 50, "--to", "archive")
    site.wait_for_processes()


def _create_format_1(site):
    site.policy(**TIERS)
    folder = write_folder(site.folder / "checkpoint-1", **FILES)
    (folder / "run.sh").chmod(0o755)
    (folder / "empty").mkdir()
    site.cli("import", folder, "--settle", 0, "--metric", "loss=9")
    job = """
        from release.stored_run import rank_state
        with tierctl.Checkpointer(policy) as ckpt:
            for step in (10, 20, 30):
                pin = "warm" if step == 10 else None
                ckpt.save(step, rank_state(step), metrics={"loss": 10 / step, "tokens": step}, pin=pin).wait()
    """
    results_of(site, "ab", job)
    site.cli("pin", 30, "mistake")
    site.cli("unpin", "mistake")
    site.cli("annotate", 20, "accuracy=0.75")
    site.cli("rollback", 20, "--yes")
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        ckpt.save(25, single_rank_state())
    for step in (1, 10):  # These two are stored only in the archive, compressed.
        site.cli("promote", step, "--to", "archive")
        site.cli("rm", step, "--from", "lustre", "--yes")
    site.wait_for_processes()


def main():
    target = STORED / f"format-{FORMAT}"
    if target.exists():
        sys.exit(f"{target} exists, and must stay as the release that made it wrote it")
    os.environ.update(TIERCTL_NODE="login", GLOO_SOCKET_IFNAME="lo", PYTHONPATH=str(STORED.parents[1]))
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TIERCTL_TEST_SITE"] = folder
        site = Site(Path(folder))
        try:
            {1: _create_format_1, 2: _create_format_2}[FORMAT](site)
        finally:
            site.close()
        for tier in TIERS:  # Git keeps no empty folders, and leases would expire.
            shutil.copytree(site.root(tier), target / tier, ignore=shutil.ignore_patterns("leases"))


if __name__ == "__main__":
    from release import stored_run  # A saved class is found by its module's name.

    stored_run.main()
