"""Rank 0 of the played job: it opens a Checkpointer, saves, and restores twice."""

import os
import shutil
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, ClassVar
from unittest.mock import patch

import torch.distributed as dist
import yaml
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks import counted_driver
from benchmarks.crowd.files import Parts
from benchmarks.crowd.job import KEPT, PER_NODE, Job, name_of, ranks_of
from benchmarks.crowd.messages import Cue, require_all_played
from benchmarks.crowd.players import Players
from tierctl import Checkpointer
from tierctl.engine.distributed.group import Decide, Work, nothing
from tierctl.engine.distributed.rpc import listen
from tierctl.engine.distributed.store_group import StoreGroup
from tierctl.engine.mover.process import MoverProcess
from tierctl.engine.mover.protocol import MoverSetup
from tierctl.engine.state.restore.record_exchange import parts_to_merge
from tierctl.engine.storage.run import Run
from tierctl.policies.config.load import load_policy
from tierctl.tiers import layout
from tierctl.tiers.format.digests import Digest
from tierctl.tiers.format.manifest import Manifest
from tierctl.tools.views.checkpoints import describe_all

_TIMEOUT = 600


class _CueingGroup(StoreGroup):
    """The real group of rank 0, which also tells the players when it has done its work for a collective."""

    players: Players
    share: Path
    """The run's folder on this node."""
    parts: Parts
    are_nodes_new = False
    works: ClassVar[set[str]] = set()
    """The names of the functions that have done a collective's work."""

    def collective(
        self, what: str, work: Work = nothing, decide: Decide = nothing, *, leaders: bool = False
    ) -> Any:
        name = (work.func if isinstance(work, partial) else work).__qualname__
        self.works.add(name)

        def work_and_cue() -> Any:
            result = work()
            digests = self._write_node() if name == "_Attempt._write" else []
            self.players.send(Cue(self._next_round, what, name, result, digests, self.are_nodes_new))
            return result

        return super().collective(what, work_and_cue, decide, leaders=leaders)

    def _write_node(self) -> list[tuple[int, int]]:
        """Writes the parts of the node's other ranks. Returns the digests of the records that are read."""
        (folder,) = (path for path in self.share.iterdir() if layout.is_id(path.name))
        self.parts = Parts(folder, max(2 * PER_NODE, len(parts_to_merge(0, self.size, self.size))))
        self.parts.write(folder, ranks_of(0)[1:])
        return list(map(Digest.of, self.parts.records))


def measure(job: Job, folder: Path, *, lists: bool = True) -> dict[str, float]:
    """Returns each figure by its name. Call it in a new process."""
    folder.mkdir()
    os.environ["TIERCTL_NODE"] = name_of(0)
    counted_driver.register(folder)
    with ExitStack() as stack:
        trial = _Trial(job, folder, stack)
        checkpoint = trial.commit()
        trial.seal_on_shared_tier(checkpoint)
        trial.restore(checkpoint)
    require_all_played(_CueingGroup.works)
    if lists:
        trial.list_checkpoints(checkpoint)
    return trial.figures


class _Trial:
    """The steps of one job, each of which adds to `figures`."""

    def __init__(self, job: Job, folder: Path, stack: ExitStack) -> None:
        self.figures: dict[str, float] = {}
        self._job, self._folder, self._stack = job, folder, stack
        listener = listen("127.0.0.1")
        port = listener.getsockname()[1]
        self._players = _CueingGroup.players = players = Players(job, port)
        stack.callback(players.stop)
        self._server = dist.TCPStore(
            "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=job.ranks)
        _CueingGroup.share = folder / "nvme-0" / "crowd"
        group = partial(_CueingGroup, dist.TCPStore("127.0.0.1", port, wait_for_workers=False), 0, job.ranks)
        stack.enter_context(patch("tierctl.engine.distributed.store_group._LINGER", 0))  # No player leaves.
        with self._phase("open"), patch("tierctl.engine.api.runtime.open_ranks", group):
            players.send("start")
            self._checkpointer = stack.enter_context(Checkpointer(self._policy(0)))
        self._runtime = self._checkpointer._runtime
        players.send(self._runtime.mover.network.clients[0].address)

    def commit(self) -> Manifest:
        state = self._job.state(1.0)
        with self._phase("commit"):
            self._handle = self._checkpointer.save(KEPT, state)
            self._handle.wait("nvme", _TIMEOUT)
        return self._runtime.run.tiers["nvme"].manifest(self._handle.id).as_saved()

    def seal_on_shared_tier(self, checkpoint: Manifest) -> None:
        """Times the leader's mover from the moment at which the last node has uploaded its parts."""
        group, lustre = self._runtime.group, self._runtime.run.home
        assert isinstance(group, _CueingGroup)
        node_1 = self._start_mover_of_node_1(checkpoint, group.parts)
        uploaded = Path(lustre.locate(checkpoint.id))
        while not all((uploaded / layout.record_name(part)).exists() for part in range(2 * PER_NODE)):
            time.sleep(0.01)
        group.parts.write(uploaded, range(2 * PER_NODE, self._job.ranks))
        began = time.perf_counter()
        self._handle.wait("lustre", _TIMEOUT)
        self.figures["seal on the shared tier, s"] = time.perf_counter() - began
        node_1.wait(
            lambda _: "lustre" in node_1.tiers_with(checkpoint.id), "node 1 to see the copy", _TIMEOUT
        )
        for who, mover in (("rank 0's mover", self._runtime.mover._process), ("another mover", node_1)):
            assert mover.popen
            usage = self._usage("lustre", mover.popen.pid)
            self.figures[f"shared tier: requests of {who}"] = usage.requests
            self.figures[f"shared tier: MB read by {who}"] = usage.bytes_read / 1e6
            self.figures[f"peak memory of {who}, GB"] = _peak_memory(mover.popen.pid)
        node_1.stop(_TIMEOUT)

    def restore(self, checkpoint: Manifest) -> None:
        before = self._bytes_read()
        counts = self._restore("restore at the same layout", other_layout=False)
        sent = (counts["bytes"] + counts["bytes from parents"]) / self._job.nodes
        self.figures["metadata that rank 0 reads to restore, MB"] = (self._bytes_read() - before + sent) / 1e6
        _CueingGroup.are_nodes_new = True
        self._runtime.run.tiers["nvme"].erase(checkpoint.id)
        self._restore("restore at another layout", other_layout=True)
        self.figures["peak memory of rank 0 and its store, GB"] = _peak_memory(os.getpid())

    def list_checkpoints(self, latest: Manifest) -> None:
        shutil.rmtree(_CueingGroup.share)
        run = Run(load_policy(self._policy(0)))
        for step in range(1, KEPT):
            id = layout.checkpoint_id(step, layout.Position(layout.Generation(0, "0" * 8), step))
            run.home.seal(latest.model_copy(update={"id": id, "step": step}))
        policy, began = self._policy(0, prefix=""), time.perf_counter()
        subprocess.run([sys.executable, "-m", "tierctl", "-c", policy, "ls"], check=True, capture_output=True)
        self.figures[f"tierctl ls of {KEPT} checkpoints, s"] = time.perf_counter() - began
        before, fresh = self._bytes_read(), Run(run.policy)
        assert len(describe_all(fresh, fresh.list_tiers())) == KEPT
        self.figures["read by that ls, MB"] = (self._bytes_read() - before) / 1e6

    def _restore(self, name: str, *, other_layout: bool) -> Counter[str]:
        state, before = self._job.state(0.0, other_layout=other_layout), self._usage("lustre").requests
        with self._phase(name) as counts:
            assert self._checkpointer.restore(state)
        assert all(tensor.to_local().all() for tensor in state["model"].values())
        self.figures[f"{name}: rank 0's requests to the shared tier"] = (
            self._usage("lustre").requests - before
        )
        return counts

    @contextmanager
    def _phase(self, name: str) -> Iterator[Counter[str]]:
        """Times a block until every node has the last outcome, and counts the played nodes' traffic."""
        if self.figures:
            self._players.finish()
        counts = Counter[str]()
        began, cpu = time.perf_counter(), time.process_time()
        yield counts
        counts.update(self._players.finish())
        nodes = self._job.nodes
        self.figures |= {
            f"{name}, s": time.perf_counter() - began,
            f"{name}: CPU seconds of rank 0 and its store": time.process_time() - cpu,
            f"{name}: CPU seconds of the players": counts["CPU ns"] / 1e9,
            f"{name}: requests to the store": counts["requests"] + counts["periodic requests"],
            f"{name}: those of a node, without empty polls and heartbeats": counts["requests"] / nodes,
            f"{name}: kB between a node and the store": counts["bytes"] / nodes / 1e3,
            f"{name}: kB that a node gets from its parent": counts["bytes from parents"] / nodes / 1e3,
        }

    def _policy(self, node: int, prefix: str = "counted-") -> Path:
        tiers = [
            {"name": "nvme", "driver": f"{prefix}local", "path": f"nvme-{node}"},
            {"name": "lustre", "driver": f"{prefix}shared", "path": "lustre"},
        ]
        (path := self._folder / f"{prefix}{node}.yaml").write_text(
            yaml.safe_dump({"run": "crowd", "tiers": tiers})
        )
        return path

    def _start_mover_of_node_1(self, checkpoint: Manifest, parts: Parts) -> MoverProcess:
        """Stores what node 1's ranks would have committed, and tells its mover as their leader would."""
        run, own = Run(load_policy(self._policy(1)), training=True), self._runtime.run.tiers["nvme"]
        nvme = run.tiers["nvme"]
        parts.write(Path(nvme.locate(checkpoint.id)), ranks_of(1))
        nvme.add_missing_marks(map(own.mark, own.mark_names()))
        nvme.seal(checkpoint.limited_to(ranks_of(1), own.manifest(checkpoint.id).held_bytes))
        mover = MoverProcess(run.policy, MoverSetup(node=1, nodes=self._job.nodes), nothing)
        self._stack.callback(mover.stop, 0)
        with patch.dict(os.environ, TIERCTL_NODE=name_of(1)):
            mover.send(generation=checkpoint.position.generation, commit_tier="nvme")
        return mover

    def _usage(self, tier: str, process: int | None = None) -> counted_driver.Usage:
        return counted_driver.usage(self._folder / tier, process or os.getpid())

    def _bytes_read(self) -> int:
        return self._usage("nvme-0").bytes_read + self._usage("lustre").bytes_read


def _peak_memory(process: int) -> float:
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) * 1024 / 1e9
