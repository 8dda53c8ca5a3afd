"""Slots and copy threads are placed beside the GPU. The system calls are real, and sysfs is a stand-in."""

import logging
import os
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch

import tierctl
from support import gpus
from support.gpus import driver
from support.training import assert_same
from support.waiting import wait_for
from tierctl._native import CHUNK, Arena, Segments, numa_node_of
from tierctl.engine.memory import slots
from tierctl.engine.memory.pool import Pool
from tierctl.engine.state.devices.numa import NumaNode, numa_node_at
from tierctl.engine.storage.locate import open_run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

CPUS = sorted(os.sched_getaffinity(0))
NODE = numa_node_of(b"a page of this process")
ABSENT_CPU = ABSENT_NODE = 1000
FIRST, SECOND = torch.device("cuda", 0), torch.device("cuda", 1)

needs_mbind = pytest.mark.skipif(NODE < 0, reason="memory policies are denied here")
needs_two_cpus = pytest.mark.skipif(len(CPUS) < 2, reason="needs two CPUs")


@pytest.fixture
def gpu(tmp_path):
    with gpus.installed("fake") as gpu:
        gpu.pci_devices = tmp_path / "pci"
        yield gpu


def attach(gpu, device, node, cpus):
    folder = gpu.pci_devices / f"0000:{0x3A + device.index:02x}:00.0"
    folder.mkdir(parents=True)
    (folder / "numa_node").write_text(f"{node}\n")
    (folder / "local_cpus").write_text(f"{sum(1 << cpu for cpu in cpus):x}\n")


def policies_of_slots(site):
    lines = Path("/proc/self/numa_maps").read_text().splitlines()
    return {line.split()[1] for line in lines if f"{site.root('host')}/run/.pool/" in line}


@pytest.mark.parametrize(
    ("node", "cpus", "expected"),
    [
        ("1\n", "00000001,0000000c\n", NumaNode(1, frozenset({2, 3, 32}))),
        ("-1\n", "ff\n", None),
        ("", "", None),
    ],
)
def test_sysfs_names_the_node_of_a_device(tmp_path, node, cpus, expected):
    assert numa_node_at(tmp_path) is None
    (tmp_path / "numa_node").write_text(node)
    (tmp_path / "local_cpus").write_text(cpus)
    assert numa_node_at(tmp_path) == expected


@needs_mbind
@pytest.mark.parametrize(
    ("nodes", "policy"),
    [
        ([NODE, NODE], f"prefer:{NODE}"),
        ([NODE, ABSENT_NODE], "default"),
        ([ABSENT_NODE], "default"),  # Linux refuses it, as it does a node outside the process's cpuset.
        ([-1], "default"),
    ],
)
def test_slots_prefer_the_node_that_the_gpus_share(gpu, site, nodes, policy):
    for index, node in enumerate(nodes):
        attach(gpu, torch.device("cuda", index), node, CPUS)
    state = {str(index): gpu.put(torch.arange(CHUNK), index) for index in range(len(nodes))}
    with tierctl.Checkpointer(site.policy(host={})) as ckpt:
        ckpt.save(1, state).wait()
        assert policies_of_slots(site) == {policy}
        assert_same(tierctl.load(site.policy_file), state)


@needs_mbind
def test_a_slot_is_placed_before_it_is_pinned(site):
    run = open_run(site.policy(host={}))
    with closing(Pool(run.tiers["host"], run.policy.training_tiers[0], numa_node=lambda: NODE)) as pool:
        assert slots.numa_node_of_file(pool.take(CHUNK).path) == NODE
        assert policies_of_slots(site) == {f"prefer:{NODE}"}


@pytest.mark.parametrize("node", [0, 1])
def test_a_rank_adopts_the_slots_on_its_own_node_first(site, monkeypatch, node):
    run = open_run(site.policy(host={}))
    (folder := site.root("host") / "run" / ".pool").mkdir(parents=True)
    for name in ("slot-a0", "slot-b1", "slot-c0", "slot-d1"):
        (folder / name).write_bytes(bytes(4096))
    monkeypatch.setattr(slots, "numa_node_of_file", lambda path: int(path[-1]))
    with closing(Pool(run.tiers["host"], run.policy.training_tiers[0], numa_node=lambda: node)) as pool:
        assert pool.take(4096).path.endswith(str(node))
    assert [path.name[-1] for path in folder.iterdir()] == [str(1 - node)] * 2


@needs_two_cpus
@pytest.mark.parametrize(
    ("local", "threads", "expected"),
    [([CPUS[0], ABSENT_CPU], 1, CPUS[:1]), ([ABSENT_CPU], 1, CPUS), (CPUS[:1], 2, CPUS)],
    ids=["some allowed", "none allowed", "too few for the threads"],
)
def test_copy_threads_run_on_the_allowed_cpus_of_the_gpus_node(gpu, local, threads, expected):
    attach(gpu, FIRST, 0, local)
    tensor, engine = gpu.put(torch.ones(16 * CHUNK, dtype=torch.uint8)), gpu.engine(FIRST)
    segments = Segments(np.array([[tensor.data_ptr(), 0, tensor.nbytes, 1]]), [engine], tensor)
    gpu.pin(arena := Arena(tensor.nbytes), engine)
    driver("reset")
    gpu.hold([tensor])
    before = set(os.listdir("/proc/self/task"))
    job = segments.gather(arena, 0, checksum=True, threads=threads)
    wait_for(lambda: driver("count", "cuEventSynchronize") == threads, "the copy threads")
    workers = set(os.listdir("/proc/self/task")) - before
    assert [sorted(os.sched_getaffinity(int(worker))) for worker in workers] == [expected] * threads
    driver("release")
    assert job.wait(60)
    assert sorted(os.sched_getaffinity(0)) == CPUS


@needs_two_cpus
@pytest.mark.parametrize(("local", "levels"), [(CPUS, []), (CPUS[:1], ["INFO"]), ([ABSENT_CPU], ["WARNING"])])
def test_a_rank_that_can_run_away_from_its_gpu_is_told_to_bind(gpu, caplog, local, levels):
    attach(gpu, FIRST, 0, local)
    with caplog.at_level(logging.INFO, "tierctl"):
        gpu.engine(FIRST)
    assert [record.levelname for record in caplog.records] == levels
    assert all("--numa-binding" in message for message in caplog.messages)


def test_rocm_is_left_to_torch_with_one_warning(gpu, site, caplog, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.4")
    state = {"a": gpu.put(torch.arange(100), 0), "b": gpu.put(torch.arange(50), 1)}
    with tierctl.Checkpointer(site.policy(host={})) as ckpt:
        for step in (1, 2):
            ckpt.save(step, state).wait()
        assert_same(tierctl.load(site.policy_file), state)
    (warning,) = caplog.messages
    assert "does not support ROCm" in warning
    assert gpu.engine(FIRST) is gpu.engine(SECOND) is None
