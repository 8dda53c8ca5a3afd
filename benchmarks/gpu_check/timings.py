"""The stages of the benchmark. Each records its figures, in seconds, as "method/measure"."""

import os
import shutil
import statistics
from collections.abc import Callable
from functools import partial
from time import perf_counter

import torch
import torch.distributed.checkpoint as dcp

import tierctl
from benchmarks import savers
from benchmarks.gpu_check.model import Training
from benchmarks.gpu_check.report import BARE_COPY, DCP, DRAINING, EAGER, LAZY, PINNING, TORCH_SAVE
from benchmarks.gpu_check.settings import Settings
from benchmarks.harness import set_cache
from benchmarks.states import bare_copy, state_dicts, synchronize
from tierctl.engine.memory.slots import numa_node_of_file
from tierctl.engine.state.devices.gpu import accelerators

ROUNDS = 5
PINNING_SECONDS_PER_GB = 1.0
"""How long steps are timed after `due` has begun to reserve and pin a slot. The pinning ends sooner."""


def time_bare_copy(settings: Settings) -> None:
    training = Training(settings)
    tensors = training.tensors()
    settings.record("state", f"{len(tensors)} tensors, {sum(t.nbytes for t in tensors) / 1e9:.3g} GB")
    copy = bare_copy(training.state)
    timed(copy)
    settings.record(f"{BARE_COPY}/stall", statistics.median(timed(copy) for _ in range(ROUNDS)))


def time_eager(settings: Settings) -> None:
    training = Training(settings)
    usual = _usual_step(training)
    with tierctl.Checkpointer(settings.policy("run", "eager", drains=False)) as ckpt:
        ckpt.restore(training.state)
        end = perf_counter() + PINNING_SECONDS_PER_GB * settings.gigabytes
        ckpt.due(1)
        _record_steps(settings, PINNING, training, usual, until=lambda: perf_counter() > end)
        _time_saves(settings, EAGER, training, ckpt)
        ckpt.save(ROUNDS + 3, training.state).wait()
        settings.record("NUMA", _describe_placement(settings))
        restore = partial(_restore_from, "host", ckpt, training)
        settings.record(f"{EAGER}/restore", time_restore(training, restore, training.digest()))


def time_lazy(settings: Settings) -> None:
    training = Training(settings)
    with tierctl.Checkpointer(settings.policy("run", "lazy", drains=False)) as ckpt:
        _time_saves(settings, LAZY, training, ckpt)


def time_drain_and_restore(settings: Settings) -> None:
    training = Training(settings)
    usual, policy = _usual_step(training), settings.policy("run", "eager", drains=True)
    with tierctl.Checkpointer(policy) as ckpt:
        ckpt.save(1, training.state)  # The slots are pinned during this save and its drain.
        ckpt.wait()
        digest, began = training.digest(), perf_counter()
        handle = ckpt.save(2, training.state)

        def is_drained() -> bool:
            try:
                handle.wait("disk", timeout=0)
            except tierctl.Timeout:
                return False
            return True

        _record_steps(settings, DRAINING, training, usual, until=is_drained)
        settings.record(f"{EAGER}/until on disk", perf_counter() - began)
    set_cache(settings.disk, warm=False)
    with tierctl.Checkpointer(policy) as ckpt:
        restore = partial(_restore_from, "disk", ckpt, training)
        settings.record(f"{EAGER}/restore from disk", time_restore(training, restore, digest))


def time_dcp(settings: Settings) -> None:
    """Times dcp.async_save. Like torch.save, it writes to memory, so that the disk cannot slow it."""
    training, stager, folder = Training(settings), savers.cached_stager(), settings.memory / "dcp"
    stalls = []
    for _ in range(3):
        shutil.rmtree(folder, ignore_errors=True)
        synchronize()
        began = perf_counter()
        finish = savers.dcp_async_save(training.state, folder, stager)
        stalls.append(perf_counter() - began)
        _record_stalls(settings, DCP, stalls, warm_ups=1)
        finish()
    load = partial(dcp.load, state_dicts(training.state), checkpoint_id=folder, no_dist=True)
    settings.record(f"{DCP}/restore", time_restore(training, load, training.digest()))


def time_torch_save(settings: Settings) -> None:
    training = Training(settings)
    stall = timed(partial(savers.torch_save, training.state, settings.memory))
    settings.record(f"{TORCH_SAVE}/stall", stall)

    def load() -> None:
        saved = torch.load(settings.memory / "state.pt", mmap=True, map_location="cpu")
        for key, value in training.state.items():
            value.load_state_dict(saved[key])

    settings.record(f"{TORCH_SAVE}/restore", time_restore(training, load, training.digest()))


def _describe_placement(settings: Settings) -> str:
    """Names the NUMA nodes of the GPU and of the slots, and counts the CPUs that copy threads may use."""
    slots = [numa_node_of_file(str(path)) for path in settings.memory.rglob("slot-*")]
    gpu, *nodes = ("unknown" if node is None else str(node) for node in [accelerators.numa_node, *slots])
    engine, allowed = accelerators.engine(accelerators.default_device()), os.sched_getaffinity(0)
    local = allowed.intersection(engine.local_cpus if engine else ())
    return (
        f"the GPU's node is {gpu}, and the slots' nodes are {', '.join(nodes)}; "
        f"{len(local)} of this process's {len(allowed)} CPUs are on the GPU's node"
    )


def _time_saves(settings: Settings, name: str, training: Training, ckpt: tierctl.Checkpointer) -> None:
    stalls, at_fence = [], []
    for step in range(1, ROUNDS + 3):
        synchronize()
        began = perf_counter()
        ckpt.save(step, training.state)
        stalls.append(perf_counter() - began)
        training.forward_and_backward()
        if torch.cuda.is_available():  # A device-wide sync would also wait for the snapshot's stream.
            torch.cuda.current_stream().synchronize()
        at_fence.append(timed(ckpt.fence, wait_for_device=False))
        training.optim.step()
        ckpt.wait()
        _record_stalls(settings, name, stalls, warm_ups=2)  # One warm-up for each slot.
    if name == LAZY:
        settings.record(f"{name}/wait at the fence", statistics.median(at_fence[2:]))


def _record_stalls(settings: Settings, name: str, stalls: list[float], warm_ups: int) -> None:
    settings.record(f"{name}/first stall", stalls[0])
    if steady := stalls[warm_ups:]:
        settings.record(f"{name}/stall", statistics.median(steady))


def _usual_step(training: Training) -> float:
    return statistics.median(training.step() for _ in range(2 * ROUNDS))


def _record_steps(
    settings: Settings, activity: str, training: Training, usual: float, until: Callable[[], bool]
) -> None:
    steps = [training.step()]
    while not until():
        steps.append(training.step())
    settings.record(f"{activity}/usual step", usual)
    settings.record(f"{activity}/median step", statistics.median(steps))
    settings.record(f"{activity}/longest step", max(steps))
    settings.record(f"{activity}/timed for", sum(steps))
    settings.record(f"{activity}/lost in all", sum(steps) - len(steps) * usual)


def _restore_from(tier: str, ckpt: tierctl.Checkpointer, training: Training) -> None:
    restored = ckpt.restore(training.state)
    assert restored and restored.tier == tier, restored


def time_restore(training: Training, restore: Callable[[], object], digest: str) -> float:
    torch._foreach_zero_(training.tensors())
    seconds = timed(restore)
    assert training.digest() == digest, "the restored state differs from the saved one"
    return seconds


def timed(call: Callable[[], object], *, wait_for_device: bool = True) -> float:
    wait = synchronize if wait_for_device else lambda: None
    wait()
    began = perf_counter()
    call()
    wait()
    return perf_counter() - began
