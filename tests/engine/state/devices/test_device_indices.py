"""A process that comes back on another GPU. `torch.cuda` is imitated, since this takes several GPUs."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import tierctl
from tierctl.engine.state.devices import gpu
from tierctl.engine.state.flatten import rng
from tierctl.engine.state.restore import broadcast

GIB = 1 << 30


class Cuda:
    """The generators and memory statistics of `torch.cuda`, in a script that never calls `set_device`."""

    def __init__(self, count, memory, draws=0):
        """Each device with at least a GiB of `memory` has drawn as many numbers as `draws` plus its index."""
        self._memory = memory
        self.offsets = [draws + i if draws and memory.get(i, 0) >= GIB else 0 for i in range(count)]

    def is_available(self):
        return True

    is_initialized = is_available

    def device_count(self):
        return len(self.offsets)

    def current_device(self):
        return 0

    def memory_stats_as_nested_dict(self, index):
        held = {"all": {"current": self._memory.get(index, 0)}}
        return {"allocated_bytes": held, "reserved_bytes": held}

    def get_rng_state_all(self):
        return [torch.tensor([1234, offset]).view(torch.uint8) for offset in self.offsets]

    def set_rng_state(self, state, index):
        self.offsets[index] = int(state.view(torch.int64)[1])


@pytest.fixture
def use(monkeypatch):
    def use(cuda):
        monkeypatch.setattr(rng, "_accelerators", lambda: [("cuda", cuda)])
        return cuda

    return use


@pytest.mark.parametrize("stored", ["with the devices in use", "without them"])
@pytest.mark.parametrize(
    ("count", "before", "after", "offsets"),
    [
        pytest.param(4, {5: GIB}, {1: GIB}, [0, 105, 0, 0], id="from 8 GPUs to 4"),
        pytest.param(1, {5: GIB}, {0: GIB}, [105], id="to one visible GPU"),
        pytest.param(4, {5: GIB, 0: 512}, {1: GIB, 0: 512}, [0, 105, 0, 0], id="with stray tensors"),
        pytest.param(2, {4: GIB, 5: GIB}, {0: GIB, 1: GIB}, [104, 105], id="a model on two GPUs"),
        pytest.param(4, {2: GIB}, {2: GIB}, [0, 0, 102, 0], id="the same GPU"),
        pytest.param(4, {2: GIB}, {}, [0, 0, 102, 0], id="before the model is moved"),
        pytest.param(2, {0: GIB, 1: GIB}, {1: GIB}, [100, 101], id="while the model is being moved"),
    ],
)
def test_the_generator_in_use_follows_the_process(use, stored, count, before, after, offsets):
    use(Cuda(8, before, draws=100))
    state = tierctl.RNG().state_dict()
    if stored == "without them":
        state.pop("cuda_in_use")
    cuda = use(Cuda(count, after))
    tierctl.RNG().load_state_dict(state)
    assert cuda.offsets == offsets


def test_a_rank_that_has_yet_to_choose_its_gpu_finds_its_generator_on_each(use, monkeypatch):
    use(Cuda(8, {5: GIB}, draws=100))
    state = tierctl.RNG().state_dict()
    cuda = use(Cuda(2, {}))
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    tierctl.RNG().load_state_dict(state)
    assert cuda.offsets == [105, 105]


def test_the_generator_follows_through_a_checkpoint(use, site):
    with tierctl.Checkpointer(site.policy(host={})) as ckpt:
        use(Cuda(8, {5: GIB}, draws=100))
        ckpt.save(1, {"rng": tierctl.RNG()}).wait()
        cuda = use(Cuda(2, {1: GIB}))
        ckpt.restore({"rng": tierctl.RNG()})
    assert cuda.offsets == [0, 105]


@pytest.mark.parametrize(
    ("backends", "bound", "restored", "memory", "expected"),
    [
        ("cuda:nccl", "cuda:3", ["cpu", "cuda:2"], {}, "cuda:3"),
        ("cuda:nccl", None, ["cpu", "cuda:2"], {}, "cuda:2"),
        ("cuda:nccl", None, ["cpu"], {1: GIB}, "cuda:1"),
        ("cuda:nccl", None, ["cpu"], {}, "cuda:0"),
        ("cpu:gloo,cuda:nccl", "cuda:3", ["cpu", "cuda:2"], {}, "cpu"),
    ],
)
def test_host_tensors_are_broadcast_through_the_ranks_own_gpu(
    monkeypatch, backends, bound, restored, memory, expected
):
    monkeypatch.setattr(dist, "get_backend_config", lambda group: backends)
    monkeypatch.setattr(torch, "get_device_module", lambda kind: Cuda(4, memory))
    group = SimpleNamespace(bound_device_id=bound and torch.device(bound))
    device = broadcast._device_for(group, torch.ones(1), list(map(torch.device, restored)))
    assert device == torch.device(expected)


def test_a_save_waits_for_offloads_from_the_gpu_in_use_and_not_the_current_one(monkeypatch):
    accelerators, synchronized = gpu.Accelerators(), []
    monkeypatch.setattr(accelerators, "synchronize", synchronized.append)
    monkeypatch.setattr(torch, "cuda", Cuda(4, {2: GIB}))
    accelerators.wait_for_offloads([SimpleNamespace(is_cpu=True, is_pinned=lambda: False)])
    assert not synchronized
    accelerators.wait_for_offloads([SimpleNamespace(is_cpu=True, is_pinned=lambda: True)])
    assert synchronized == [torch.device("cuda", 2)]
