"""Times rank 0's work for a checkpoint of 5,120 ranks on 640 nodes, with 1,000 sharded tensors per rank.

Rank 0 runs the real code, on torch's in-process store and real folders. The other ranks are simulated:
their messages are copies of rank 0's, and their files are hard links to rank 0's. Each shard has one element.
"""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
import torch.distributed as dist
import yaml
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.harness import Bench, Figures, Report, Table, Target, in_new_process, interleave
from tierctl.engine.distributed.group import Decide, Work, nothing
from tierctl.engine.distributed.inventory import Cluster, summarize
from tierctl.engine.distributed.network import Network
from tierctl.engine.distributed.peers import PeerServer
from tierctl.engine.distributed.rpc import Address, Client, Server, listen
from tierctl.engine.distributed.store import _encode
from tierctl.engine.distributed.store_group import StoreGroup
from tierctl.engine.load.live_state import StateTargets
from tierctl.engine.load.loader import load
from tierctl.engine.mover.client import MoverClient
from tierctl.engine.mover.gather import gather
from tierctl.engine.save.generation import GenerationGuard
from tierctl.engine.save.request import SaveRequest
from tierctl.engine.save.saver import Saver
from tierctl.engine.storage.reader import Reader
from tierctl.engine.storage.run import Run
from tierctl.engine.storage.transfer import RateLimiter
from tierctl.policies.config.load import load_policy
from tierctl.tiers import layout
from tierctl.tiers.format.manifest import Manifest
from tierctl.tools.views.checkpoints import describe_all

RANKS, PER_NODE, TENSORS, KEPT = 5120, 8, 1000, 76


class Crowd(StoreGroup):
    """Rank 0 of a large job. It writes the other ranks' entries to the store itself."""

    def __init__(self) -> None:
        super().__init__(dist.HashStore(), 0, 1, 600)
        self.size = RANKS
        self.nodes = [list(range(first, first + PER_NODE)) for first in range(0, RANKS, PER_NODE)]
        self.node_names = [f"gpu-node-{number:04d}" for number in range(len(self.nodes))]
        self.next_results: Callable[[int], Any] | None = None
        """Returns each rank's result in the next collective, if that differs from rank 0's."""
        self.received = 0
        """The bytes of JSON that every rank gets from the store."""

    def collective(
        self, what: str, work: Work = nothing, decide: Decide = nothing, *, leaders: bool = False
    ) -> Any:
        decision = super().collective(what, work, decide, leaders=leaders)
        self.received += len(json.dumps(decision))
        return decision

    def _enter(self, what: str, entry: dict[str, Any]) -> int:
        number = super()._enter(what, entry)
        results, self.next_results = self.next_results, None
        others = ({"result": results(rank)} if results else entry for rank in range(1, RANKS))
        entries = ({"rank": rank, "what": what, **each} for rank, each in enumerate(others, 1))
        # Append all entries in one call, since in a real job rank 0 does not wait for the other ranks' calls.
        lines = b"".join(b".%s\n" % _encode(each) for each in entries)
        self.store._call("append", f"{self.store._prefix}{number}/entries", lines)
        self.store.count(f"{number}/count", RANKS - 1)
        return number


def _bytes_read() -> int:
    return int(Path("/proc/self/io").read_text().split()[1])


def _sharded_state() -> dict[str, Any]:
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=RANKS)
    mesh = init_device_mesh("cpu", (RANKS,))
    names = (f"layers.{number // 10}.feed_forward.w{number % 10}.weight" for number in range(TENSORS))
    return {"model": {name: DTensor.from_local(torch.ones(1, 1), mesh, [Shard(0)]) for name in names}}


def _link_parts(source: str, folder: str, parts: range) -> None:
    os.makedirs(folder, exist_ok=True)
    for part in parts:
        for name in (layout.tensors_name, layout.record_name):
            with suppress(FileExistsError):  # Rank 0's node has sent the records of its own ranks.
                os.link(f"{source}/{name(0)}", f"{folder}/{name(part)}")


def _seal(
    run: Run, crowd: Crowd, guard: GenerationGuard, state: dict[str, Any]
) -> tuple[Manifest, float, float]:
    nvme, lustre = run.tiers.values()
    mover = MoverClient(run, crowd)
    mover._process.stop(0)  # The mover's work is done below, where it can be timed.
    began = perf_counter()
    request = SaveRequest.of(KEPT, None, None, None)
    id = Saver(run, crowd, mover, guard).save(request, state).result().id
    on_nodes = perf_counter() - began
    _link_parts(nvme.locate(id), nvme.locate(id), range(1, PER_NODE))

    @cache
    def upload_the_others() -> float:
        """Links the other ranks' parts once the leader asks, since it would read back earlier files."""
        began = perf_counter()
        _link_parts(nvme.locate(id), lustre.locate(id), range(1, RANKS))
        return perf_counter() - began

    began = perf_counter()
    with Reader(nvme.manifest(id).as_saved(), [nvme]) as reader:
        sealed = gather(reader, lustre, range(PER_NODE), RateLimiter(), lambda _: upload_the_others())
    return sealed, on_nodes, perf_counter() - began - upload_the_others()


def _list(run: Run, policy: Path, latest: Manifest) -> tuple[float, int]:
    for step in range(1, KEPT):
        id = layout.checkpoint_id(step, layout.Position(layout.Generation(0, "0" * 8), step))
        run.home.seal(latest.model_copy(update={"id": id, "step": step}))
    began = perf_counter()
    subprocess.run([sys.executable, "-m", "tierctl", "-c", policy, "ls"], check=True, capture_output=True)
    seconds, before, fresh = perf_counter() - began, _bytes_read(), Run(run.policy)
    assert len(describe_all(fresh, fresh.list_tiers())) == KEPT
    return seconds, _bytes_read() - before


def _restore(cluster: Cluster, crowd: Crowd, state: dict[str, Any]) -> Figures:
    own = summarize(cluster.listing("nvme"))

    def summary(rank: int) -> dict[str, Any] | None:
        copies = dict.fromkeys(own["copies"], crowd.nodes[rank // PER_NODE])
        return None if rank % PER_NODE else {"nvme": own | {"copies": copies}}

    crowd.next_results, crowd.received = summary, 0
    for tensor in state["model"].values():
        tensor.to_local().zero_()
    before, began = _bytes_read(), perf_counter()
    with StateTargets(crowd).filling(state, "a restore") as target:
        restored = load(cluster, crowd, "latest", target).restored
    seconds, read = perf_counter() - began, _bytes_read() - before
    assert restored and all(tensor.to_local().all() for tensor in state["model"].values())
    return seconds, read + crowd.received


def _trial(folder: Path) -> Figures:
    tiers = [{"name": n, "driver": d, "path": n} for n, d in (("nvme", "local"), ("lustre", "shared"))]
    (policy := folder / "run.yaml").write_text(yaml.safe_dump({"run": f"run-{os.getpid()}", "tiers": tiers}))
    run, state, crowd, network = Run(load_policy(policy)), _sharded_state(), Crowd(), Network()
    server = Server(listen("127.0.0.1"), "secret", {"read": PeerServer(run).read})
    network.clients = [
        Client(Address(name, "127.0.0.1", server.port, "secret"), 60) for name in crowd.node_names
    ]
    cluster = Cluster(run, crowd, network)
    guard = GenerationGuard(cluster, crowd)
    sealed, *sealing = _seal(run, crowd, guard, state)
    restoring, metadata = _restore(cluster, crowd, state)
    listing, listed = _list(run, policy, sealed)
    crowd.leave("is done")
    return *sealing, listing, restoring, listed / 1e6, metadata / 1e6


def run(bench: Bench) -> Report:
    figures = interleave({"": lambda: in_new_process(_trial, bench.disk)}, bench.few_rounds)[""]
    limits = {
        "5,120 ranks: save and seal on the nodes": (10, " s"),
        "5,120 ranks: seal on the shared tier": (10, " s"),
        f"5,120 ranks: tierctl ls of {KEPT} checkpoints": (10, " s"),
        "5,120 ranks: choose, plan and make a restore": (10, " s"),
        "5,120 ranks: read by that ls": (10, " MB"),
        "5,120 ranks: metadata for a rank that restores": (2, " MB"),
    }
    targets = [
        Target(what, figure, *limit) for (what, limit), figure in zip(limits.items(), figures, strict=True)
    ]
    return Report(Table(["", "measured"], [target.row()[:2] for target in targets]), targets)
