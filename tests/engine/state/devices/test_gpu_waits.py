"""How work on a GPU is ordered and how long it is waited for. `pytest -m gpu` runs this on hardware."""

import numpy as np
import pytest
import torch

import tierctl
from support import gpus
from tierctl._native import CHUNK, Arena
from tierctl.engine.state.devices import device_task
from tierctl.engine.state.snapshot.copy_plan import UNSTAGED, CopyPlan
from tierctl.engine.state.snapshot.tensor_copy import TensorCopier, digests_of

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


@pytest.fixture(params=["fake", gpus.REAL])
def gpu(request):
    with gpus.installed(request.param) as gpu:
        yield gpu


@pytest.fixture
def short_timeouts(monkeypatch):
    """Call it once the GPU has been started, which may take seconds."""
    monkeypatch.setattr(device_task, "_TIME_TO_STOP", 0)
    return lambda: monkeypatch.setattr(device_task, "TIMEOUT", 0.1)


def copier_of(gpu, tensor, offset=0, **options):
    return TensorCopier([tensor], CopyPlan([tensor], gpu.devices_of([tensor]), np.array([offset]), **options))


@pytest.mark.parametrize("work", ["gather", "scatter", "strided", "digest", "lazy digest", "synchronize"])
def test_all_work_on_a_stuck_gpu_ends_in_a_timeout(gpu, work, short_timeouts):
    weights, arena = gpu.put(torch.ones(64, 64, dtype=torch.uint8)), Arena(4096)
    window, yes = memoryview(arena), np.ones(1, bool)
    flat, strided = copier_of(gpu, weights), copier_of(gpu, weights.t())
    unstaged = copier_of(gpu, weights, UNSTAGED, digested=yes)
    flat.pin(arena)
    call = {
        "gather": lambda: flat.gather(window, 0),
        "scatter": lambda: flat.scatter(window, 0),
        "strided": lambda: strided.scatter(window, 0),
        "digest": lambda: unstaged.gather(window, 0),
        "lazy digest": lambda: unstaged.wait(unstaged.gather_lazily(window, yes, None)),
        "synchronize": flat.synchronize,
    }[work]
    short_timeouts()
    with gpu.stuck(weights), pytest.raises(tierctl.Timeout, match="is the GPU stuck") as raised:
        flat.follow_producers()
        call()
    assert "0.1 s" in str(raised.value)


def test_a_restore_on_a_stuck_gpu_times_out_and_does_not_fall_back(gpu, site, short_timeouts, caplog):
    state = {"weights": gpu.put(torch.ones(1000, dtype=torch.uint8))}
    with tierctl.Checkpointer(site.policy(host={})) as ckpt:
        ckpt.save(1, state).wait()
        caplog.clear()
        short_timeouts()
        with gpu.stuck(state["weights"]), pytest.raises(tierctl.Timeout, match="is the GPU stuck"):
            ckpt.restore(state)
    assert not caplog.messages


def test_a_digest_follows_the_kernels_queued_before_it(gpu):
    weights = gpu.put(torch.zeros(CHUNK, dtype=torch.uint8))
    expected = digests_of([gpu.put(torch.full([CHUNK], 5, dtype=torch.uint8))])
    with gpu.side_stream():
        gpu.fill_late(weights, 5)
        assert digests_of([weights]) == expected
