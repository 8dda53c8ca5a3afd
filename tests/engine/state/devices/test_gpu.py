"""Saving and restoring GPU tensors. Tests that take `gpu` also run on hardware, with `pytest -m gpu`."""

import os
import signal
import threading

import pytest
import torch

import tierctl
from support import gpus
from support.gpus import driver
from support.training import assert_same, bits, frozen
from support.waiting import wait_for
from tierctl._native import CHUNK, Arena, chunk_checksums
from tierctl.engine.state.flatten.flat_state import FlatState
from tierctl.engine.state.snapshot import tensor_copy
from tierctl.engine.state.snapshot.digests import digest_on_device
from tierctl.engine.state.snapshot.snapshot import Snapshot

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

POOL = {"host": {}}
RING = {"nvme": {}}
through_pool_and_ring = pytest.mark.parametrize("tiers", [POOL, RING], ids=["pool", "ring"])


@pytest.fixture(params=["fake", gpus.REAL])
def gpu(request):
    with gpus.installed(request.param) as gpu:
        yield gpu


@pytest.fixture
def fake_gpu():
    with gpus.installed("fake") as gpu:
        yield gpu


def mixed_state(gpu, seed):
    torch.manual_seed(seed)
    packed = gpu.put(torch.randn(300, 128))
    tied = gpu.put(torch.randn(10))
    return {
        "large": gpu.put(torch.randn(3 * CHUNK + 1)),
        "offloaded": torch.randn(CHUNK + 3),
        "small": [row[:100] for row in packed],
        "on another": gpu.put(torch.randn(CHUNK), 1),
        "transposed": gpu.put(torch.randn(700, 900)).t(),
        "conjugate": gpu.put(torch.randn(9, dtype=torch.complex64)).conj(),
        "half": gpu.put(torch.randn(1001).bfloat16()),
        "flags": gpu.put(torch.randn(77) > 0),
        "scalar": gpu.put(torch.randn(())),
        "empty": gpu.put(torch.empty(0, 3)),
        "tied": [tied, tied],
    }


def assert_round_trip(gpu, policy):
    saved, restored = mixed_state(gpu, 1), mixed_state(gpu, 2)
    large = restored["large"]
    with tierctl.Checkpointer(policy) as ckpt:
        ckpt.save(1, saved).wait()
        ckpt.restore(restored)
    assert restored["large"] is large
    assert_same(restored, saved)
    loaded = tierctl.load(policy)
    assert loaded["large"].is_cpu
    assert_same(loaded, saved)


def started(gpu):
    """With the self-test over, so that what the driver counts from here on is the test's own."""
    assert gpu.engine(torch.device("cuda", 0)) is not None
    driver("reset")
    return gpu


@through_pool_and_ring
def test_a_state_on_gpus_and_the_host_comes_back_exactly(gpu, site, tiers, caplog):
    assert_round_trip(gpu, site.policy(**tiers))
    assert gpu.engine(torch.device("cuda", 0)) is not None
    assert all("saves stream" in message for message in caplog.messages)


@through_pool_and_ring
def test_a_save_waits_for_the_kernels_queued_before_it(gpu, site, tiers):
    state = {"weights": gpu.put(torch.zeros(CHUNK, dtype=torch.uint8))}
    with tierctl.Checkpointer(site.policy(**tiers)) as ckpt:
        ckpt.save(0, state).wait()  # Pinning and the self-test would hide a missing wait.
        gpu.fill_late(state["weights"], 1)
        ckpt.save(1, state).wait()
        assert bits(tierctl.load(site.policy_file)["weights"]) == b"\1" * CHUNK
        with gpu.side_stream():
            gpu.fill_late(state["weights"], 2)
            ckpt.save(2, state).wait()
        assert bits(tierctl.load(site.policy_file)["weights"]) == b"\2" * CHUNK


def test_kernels_queued_before_a_restore_do_not_overwrite_it(gpu, site):
    state = {"weights": gpu.put(torch.ones(CHUNK, dtype=torch.uint8))}
    with tierctl.Checkpointer(site.policy(**POOL)) as ckpt:
        ckpt.save(1, state).wait()
        with gpu.side_stream():
            gpu.fill_late(state["weights"], 9)
        ckpt.restore(state)
    gpu.synchronize(torch.device("cuda", 0))
    assert bits(state["weights"]) == b"\1" * CHUNK


def test_torch_copies_where_the_driver_is_missing(gpu, site, caplog):
    gpu.library = "no-such-driver.so"
    assert_round_trip(gpu, site.policy(**POOL))
    assert caplog.text.count("cannot use cuda:0, so torch's slower copies are used") == 1


@pytest.mark.parametrize("call", ["cuMemcpyDtoHAsync", "cuMemcpyHtoDAsync"])
def test_torch_copies_where_the_self_test_fails(fake_gpu, site, call, caplog):
    driver("ignore", call)
    assert_round_trip(fake_gpu, site.policy(**POOL))
    assert "test pattern" in caplog.text


def test_copies_cross_from_one_pinned_block_to_the_next(gpu):
    size = 255 * CHUNK + 12
    tensors = [gpu.put(torch.ones(size, dtype=torch.uint8)), gpu.put(torch.randint(9, (2 * CHUNK,)).byte())]
    snapshot = Snapshot(FlatState({"tensors": tensors}))
    arena = Arena(snapshot.size)
    snapshot.fill(arena, lazy=False)
    assert bytes(memoryview(arena)[-2 * CHUNK :]) == bits(tensors[1])
    assert snapshot.metadata.checksums == chunk_checksums(arena)


@pytest.mark.parametrize("gpu", [gpus.REAL], indirect=True)
def test_a_strided_tensor_takes_little_extra_memory_on_the_gpu(gpu, site):
    state = {"transposed": gpu.put(torch.randn(9000, 9000)).t()}
    expected = bits(state["transposed"])
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with tierctl.Checkpointer(site.policy(**POOL)) as ckpt:
        ckpt.save(1, state).wait()
        assert torch.cuda.max_memory_allocated() - before <= 20 * CHUNK
        state["transposed"].zero_()
        ckpt.restore(state)
    assert torch.cuda.max_memory_allocated() - before <= (tensor_copy.copy_threads() + 1) * 20 * CHUNK
    assert bits(state["transposed"]) == expected


def test_training_resumes_exactly(gpu, site):
    def new_state(seed):
        torch.manual_seed(seed)
        model = gpu.move(
            torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout())
        )
        return {"model": model, "optim": torch.optim.AdamW(model.parameters()), "rng": tierctl.RNG()}

    def train(state):
        state["optim"].zero_grad()
        state["model"](gpu.put(torch.randn(4, 8))).square().sum().backward()
        state["optim"].step()
        return frozen(state)

    with tierctl.Checkpointer(site.policy(host={}, nvme={})) as ckpt:
        train(state := new_state(1))
        ckpt.save(1, state)
        expected = train(state)
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        ckpt.restore(state := new_state(2))
        assert_same(train(state), expected)


@pytest.mark.parametrize("snapshot", ["eager", "lazy"])
def test_a_nan_in_a_parameter_on_the_gpu_is_found(gpu, site, snapshot, caplog):
    model = gpu.move(torch.nn.Linear(1000, 1000))
    state = {"model": model, "optim": torch.optim.SGD(model.parameters())}
    with tierctl.Checkpointer(site.policy(save={"snapshot": snapshot}, **POOL)) as ckpt:
        ckpt.save(1, state).wait()
        assert "model.bias" not in caplog.text
        model.bias.detach()[-1:].fill_(torch.nan)
        ckpt.save(2, state).wait()
    assert "diverged" in caplog.text and "model.bias" in caplog.text


def test_the_pool_is_pinned_once_and_small_tensors_share_a_copy(fake_gpu, site):
    state = {"rows": [row[:10] for row in started(fake_gpu).put(torch.randn(1000, 128))]}
    state["large"] = fake_gpu.put(torch.randn(100_000))
    with tierctl.Checkpointer(site.policy(host={}, nvme={})) as ckpt:
        for step in range(6):
            ckpt.save(step, state)
            ckpt.wait()
        assert driver("count", "cuMemHostRegister") <= 3  # Once for each slot, and not for each save.
        assert driver("count", "cuMemcpyDtoHAsync") == 6 * 2
        ckpt.restore(state)
    assert driver("count", "cuMemcpyHtoDAsync") == 1000 + 1
    assert driver("count", "pageable copies") == 0


@through_pool_and_ring
def test_memory_that_cannot_be_pinned_costs_only_a_warning(fake_gpu, site, tiers, caplog):
    state = {"weights": started(fake_gpu).put(torch.randn(1000))}
    driver("fail", "cuMemHostRegister", 0, gpus.OUT_OF_MEMORY)
    with tierctl.Checkpointer(site.policy(**tiers)) as ckpt:
        ckpt.save(1, state)
    assert_same(tierctl.load(site.policy_file), state)
    assert caplog.text.count("cannot be pinned") == 1


@through_pool_and_ring
def test_a_broken_gpu_fails_the_save_and_the_restore_and_spares_the_checkpoint_before(fake_gpu, site, tiers):
    state = {"weights": started(fake_gpu).put(torch.randn(1000))}
    with tierctl.Checkpointer(site.policy(**tiers)) as ckpt:
        ckpt.save(1, state).wait()
        driver("fail", "cuEventSynchronize", 0, gpus.ILLEGAL_ADDRESS)
        with pytest.raises(tierctl.SaveFailed, match="cuEventSynchronize failed: CUDA_ERROR_ILLEGAL_ADDRESS"):
            ckpt.save(2, state)
        with pytest.raises(tierctl.Error, match="CUDA_ERROR_ILLEGAL_ADDRESS") as raised:
            ckpt.restore(state)
        assert not isinstance(raised.value, tierctl.Corrupt)
    assert site.steps(*tiers) == [1]
    assert_same(tierctl.load(site.policy_file), state)


@pytest.mark.parametrize("gpu", [gpus.REAL], indirect=True)
def test_digests_take_little_memory_on_the_gpu_and_equal_the_same_sums_on_the_host(gpu):
    tensors = [torch.randn(5000, 5000), torch.randn(3000, 3000).t(), torch.randn(1001).half()]
    on_gpu = [gpu.put(tensor) for tensor in tensors]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    digests = tensor_copy.digests_of(on_gpu).tolist()
    assert torch.cuda.max_memory_allocated() - before <= 90 * CHUNK

    def on_host():
        assert digests == (yield from digest_on_device(tensors))

    list(on_host())


@pytest.mark.parametrize("gpu", [gpus.REAL], indirect=True)
def test_a_generator_that_was_saved_on_another_index_goes_to_the_gpu_in_use(gpu):
    weights = gpu.put(torch.ones(1 << 20))
    torch.rand_like(weights)
    state = tierctl.RNG().state_dict()
    assert state["cuda_in_use"] == [0]
    expected = torch.rand_like(weights)
    state |= {"cuda": [torch.zeros_like(state["cuda"][0]), state["cuda"][0]], "cuda_in_use": [1]}
    tierctl.RNG().load_state_dict(state)
    assert torch.equal(torch.rand_like(weights), expected)


def test_an_interrupted_save_leaves_no_copy_running(fake_gpu):
    state = {"weights": started(fake_gpu).put(torch.ones(64 * CHUNK, dtype=torch.uint8))}
    snapshot = Snapshot(FlatState(state))
    arena = Arena(snapshot.size)
    fake_gpu.hold([state["weights"]])

    def interrupt():
        wait_for(lambda: driver("count", "cuEventSynchronize"))
        os.kill(os.getpid(), signal.SIGUSR1)

    def on_signal(*_):
        driver("release")
        raise KeyboardInterrupt

    previous = signal.signal(signal.SIGUSR1, on_signal)
    threading.Thread(target=interrupt).start()
    try:
        with pytest.raises(KeyboardInterrupt) as interruption:
            snapshot.fill(arena, lazy=False)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert interruption.tb is not None  # It holds the job, as a caller's handler would.
    assert driver("count", "cuEventCreate") == driver("count", "cuEventDestroy")


@through_pool_and_ring
def test_an_offload_that_is_still_queued_is_waited_for(gpu, site, tiers):
    offloaded = gpu.pinned(torch.zeros(32 << 20, dtype=torch.uint8))
    with tierctl.Checkpointer(site.policy(**tiers)) as ckpt:
        ckpt.save(1, {"offloaded": offloaded}).wait()
        gpu.offload_late(offloaded, 7)
        ckpt.save(2, {"offloaded": offloaded})
    assert tierctl.load(site.policy_file)["offloaded"].eq(7).all()
