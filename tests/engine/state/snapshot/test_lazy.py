"""A lazy snapshot holds every value as of the call, whatever training does next.

The copy is held back in the fake CUDA driver until the training thread waits at the fence, so a write
that slipped past the fence would reach the checkpoint every time. On hardware, ballast slows it.
"""

import sys
import threading
import traceback
import weakref
from contextlib import suppress

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

import tierctl
from support import gpus
from support.gpus import driver
from support.training import assert_same, frozen
from support.waiting import wait_for
from tierctl.engine.state.snapshot.fence import Fence

pytestmark = pytest.mark.timeout(600)

LAZY = {"snapshot": "lazy"}


class Training:
    """On the "host", only one parameter is on the fake GPU; the copy of all others waits behind it."""

    def __init__(self, where, gpu, policy):
        self.where, self.gpu, self.policy = where, gpu, policy
        self.ckpt = tierctl.Checkpointer(policy)
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
        if where == "real":
            self.model.ballast = nn.Parameter(torch.zeros(1 << 26))
        if where == "host":
            gpu.put(self.model[0].bias)
        else:
            gpu.move(self.model)
        self.device = self.model[0].weight.device
        self.is_held = False
        self._releaser = None

    def close(self):
        self.is_held = False
        if self._releaser:
            self._releaser.join()
        with suppress(tierctl.SaveFailed):  # Tests assert on that themselves.
            self.ckpt.close()

    def backward(self, scale=lambda loss: loss):
        scale(self.model(torch.randn(4, 8, device=self.device)).square().mean()).backward()

    def step(self, *optimizers):
        self.model.zero_grad()
        self.backward()
        for optimizer in optimizers:
            optimizer.step()

    def stepped(self, optimizer):
        self.step(optimizer)
        return optimizer

    def save(self, **state):
        state = {"model": self.model, **state}
        self.expected = frozen(state)
        if self.where != "real":
            self._hold(state)
        self.handle = self.ckpt.save(1, state)

    def assert_still_copying(self):
        assert self.is_held or self.where == "real"

    def assert_saved_as_of_the_call(self):
        self.handle.wait()
        assert_same(tierctl.load(self.policy), self.expected)

    def _hold(self, state):
        optimizers = [value for value in state.values() if isinstance(value, torch.optim.Optimizer)]
        tensors = [
            p for o in optimizers for group in o.param_groups for p in group["params"] if p.requires_grad
        ]
        if self.where == "fake":
            tensors += [self.gpu.put(v) for o in optimizers for s in o.state.values() for v in s.values()]
        self.gpu.hold(tensors)
        self.is_held = True
        self._releaser = threading.Thread(target=self._release_at_the_fence, args=[threading.get_ident()])
        self._releaser.start()

    def _release_at_the_fence(self, trainer):
        def is_at_the_fence():
            stack = traceback.walk_stack(sys._current_frames()[trainer])
            return any(frame.f_code is Fence.wait.__code__ for frame, _ in stack)

        try:
            wait_for(lambda: not self.is_held or is_at_the_fence(), "training to reach the fence")
        finally:
            self.is_held = False
            driver("release")


class AcceleratedOptimizer(torch.optim.Optimizer):
    """Like Accelerate's: an Optimizer by type that was never initialised as one."""

    def __init__(self, optimizer):
        self.optimizer = optimizer

    def __getattr__(self, name):
        if name not in ("state", "param_groups", "defaults"):
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    def state_dict(self):
        return self.optimizer.state_dict()

    def load_state_dict(self, state):
        self.optimizer.load_state_dict(state)

    def step(self):
        self.optimizer.step()


@pytest.fixture(params=["host", "fake", gpus.REAL])
def training(request, site):
    policy = site.policy(save=LAZY, host={})
    with gpus.installed("real" if request.param == "real" else "fake") as gpu:
        training = Training(request.param, gpu, policy)
        yield training
        training.close()


def adamw(training, **options):
    return training.stepped(torch.optim.AdamW(training.model.parameters(), **options))


@pytest.mark.parametrize("kernels", ["fused", "foreach"])
def test_forward_and_backward_run_beside_the_copy_and_the_step_waits(training, kernels):
    optim = adamw(training, **{kernels: True})
    sched = torch.optim.lr_scheduler.StepLR(optim, 1)
    training.save(optim=optim, sched=sched)
    for _ in range(3):  # Gradients accumulate, and BatchNorm's buffers change.
        training.backward()
    training.assert_still_copying()
    optim.step()
    sched.step()
    training.assert_saved_as_of_the_call()


@pytest.mark.parametrize("fused", [False, True])
def test_the_fence_outlasts_a_step_that_the_scaler_skips(training, fused):
    optim, scaler = adamw(training, fused=fused), torch.amp.GradScaler(training.device.type)
    training.save(optim=optim, scaler=scaler)
    for factor in (float("inf"), 1e-3):
        optim.zero_grad()
        training.backward(lambda loss, factor=factor: scaler.scale(loss * factor))
        scaler.step(optim)
        scaler.update()
    assert optim.state[training.model[0].weight]["step"] == 2
    training.assert_saved_as_of_the_call()


def test_averaged_weights_are_copied_before_save_returns(training):
    optim, ema = adamw(training), AveragedModel(training.model)
    training.save(optim=optim, ema=ema)
    ema.update_parameters(training.model)
    ema.module[0].weight.data.add_(1)
    training.assert_still_copying()
    training.assert_saved_as_of_the_call()


def test_a_frozen_parameter_of_the_optimizer_is_copied_before_save_returns(training):
    teacher = training.model[2].weight.requires_grad_(False)
    training.save(optim=adamw(training))
    teacher.data.add_(1)
    training.assert_saved_as_of_the_call()


@pytest.mark.parametrize("first", [0, 1])
def test_either_of_two_optimizers_waits(training, first):
    optims = [
        torch.optim.AdamW(training.model[0].parameters(), fused=True),
        torch.optim.SGD(training.model[2].parameters(), lr=0.1, momentum=0.9),
    ]
    training.step(*optims)
    training.save(one=optims[0], other=optims[1])
    training.step(optims[first], optims[1 - first])
    training.assert_saved_as_of_the_call()


def test_an_optimizer_that_is_not_saved_waits_too(training):
    training.save(optim=adamw(training))
    training.step(torch.optim.AdamW(training.model.parameters(), fused=True))
    training.assert_saved_as_of_the_call()


def test_a_wrapped_optimizer_waits(training):
    optim = AcceleratedOptimizer(adamw(training, fused=True))
    training.save(optim=optim)
    training.assert_still_copying()
    training.step(optim)
    training.assert_saved_as_of_the_call()


@pytest.mark.parametrize("how", ["wrapped", "patched"])
def test_a_step_that_could_write_before_the_fence_makes_the_save_eager(site, how):
    weights = nn.Parameter(torch.zeros(1 << 24))
    optim = torch.optim.SGD([weights], lr=1)
    if how == "wrapped":
        optim = type("Lookahead", (AcceleratedOptimizer,), {})(optim)
    else:
        optim.step = lambda: None
    with tierctl.Checkpointer(site.policy(save=LAZY, host={})) as ckpt:
        ckpt.save(1, {"weights": weights, "optim": optim})
        weights.detach()[-1] = 1
    assert not tierctl.load(site.policy_file)["weights"].any()


def test_a_scheduler_leaves_the_save_lazy(training):
    optim = adamw(training)
    training.save(optim=optim, sched=torch.optim.lr_scheduler.ConstantLR(optim))
    training.assert_still_copying()
    training.step(optim)
    training.assert_saved_as_of_the_call()


@pytest.mark.parametrize("training", ["host", "fake"], indirect=True)
@pytest.mark.parametrize("method", ["resize_", "share_memory_"])
def test_freeing_a_storage_waits_for_the_copy(training, method):
    training.save(optim=adamw(training))
    training.assert_still_copying()
    weight = training.model[2].weight
    if method == "resize_":
        assert weight.untyped_storage().resize_(0).nbytes() == 0
    else:
        assert weight.share_memory_().is_shared()
    training.assert_saved_as_of_the_call()


def test_a_large_state_on_the_host_survives_being_freed(site):
    weights = nn.Parameter(torch.ones(1 << 24))
    with tierctl.Checkpointer(site.policy(save=LAZY, host={})) as ckpt:
        ckpt.save(1, {"weights": weights, "optim": torch.optim.SGD([weights], lr=1)})
        weights.untyped_storage().resize_(0)
    assert tierctl.load(site.policy_file)["weights"].all()


def test_a_small_state_on_the_host_is_copied_before_save_returns(site):
    weights = nn.Parameter(torch.zeros(1000))
    with tierctl.Checkpointer(site.policy(save=LAZY, host={})) as ckpt:
        ckpt.save(1, {"weights": weights, "optim": torch.optim.SGD([weights], lr=1)})
        weights.data.add_(1)
    assert not tierctl.load(site.policy_file)["weights"].any()


@pytest.mark.parametrize("training", ["host", "fake"], indirect=True)
def test_a_write_that_no_version_counter_shows_fails_one_checkpoint_and_no_later_one(training, site):
    optim = adamw(training)
    training.save(optim=optim)
    training.model[2].weight.data.add_(1)
    with pytest.raises(tierctl.SaveFailed, match=r"model\.2\.weight was written .* later saves are eager"):
        training.ckpt.save(2, {})
    state = {"model": training.model, "optim": optim}
    expected, handle = frozen(state), training.ckpt.save(2, state)
    training.model[2].weight.data.add_(1)
    handle.wait()
    assert site.steps("host") == [2]
    assert_same(tierctl.load(training.policy), expected)


@pytest.mark.parametrize("training", ["host", "fake"], indirect=True)
def test_a_nan_is_not_taken_for_a_write(training):
    optim = adamw(training)
    training.model[2].weight.data.fill_(float("nan"))
    training.save(optim=optim)
    training.assert_saved_as_of_the_call()


@pytest.mark.filterwarnings("error:Dynamo", "ignore::DeprecationWarning")
def test_a_compiled_step_waits(training):
    optim = adamw(training)
    step = torch.compile(lambda: optim.step(), backend="eager")
    step()
    training.save(optim=optim)
    step()
    training.assert_saved_as_of_the_call()


def test_the_fence_comes_before_an_optimizers_own_hooks(training):
    optim = adamw(training)

    def decay(*_):
        training.model[0].weight.data.mul_(0.5)

    optim.register_step_pre_hook(decay)
    training.save(optim=optim)
    training.step(optim)
    training.assert_saved_as_of_the_call()


def test_parameters_may_be_written_after_the_fence(training):
    training.save(optim=adamw(training))
    training.ckpt.fence()
    nn.init.zeros_(training.model[0].weight)
    training.assert_saved_as_of_the_call()


def test_memory_that_training_lets_go_of_lives_until_it_is_copied_and_no_longer(training):
    optim = adamw(training)
    moment = optim.state[training.model[0].weight]["exp_avg"]
    memory = weakref.ref(moment.untyped_storage())
    training.save(optim=optim)
    moment.data = torch.zeros_like(moment)
    assert memory() is not None
    training.assert_saved_as_of_the_call()
    wait_for(lambda: memory() is None, "the old memory to be freed")


@pytest.mark.parametrize("training", ["host", "fake"], indirect=True)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_before_the_fence_fails_the_checkpoint_loudly(training, site, mode, caplog):
    optim = adamw(training)
    with mode():
        training.save(optim=optim)
        training.model[2].weight.clamp_(-0.1, 0.1)
    training.step(optim)
    state = {"model": training.model, "optim": optim}
    with pytest.raises(tierctl.SaveFailed, match=r"step 1 .*model\.2\.weight was written .*ckpt\.fence\(\)"):
        training.ckpt.save(2, state)
    assert "model.2.weight" in caplog.text
    training.ckpt.save(2, state).wait()
    assert site.steps("host") == [2]


@pytest.mark.parametrize("training", ["fake"], indirect=True)
def test_a_copy_that_fails_is_the_checkpoints_failure_and_not_the_steps(training, site):
    optim = adamw(training)
    training.model[1] = nn.Identity()  # Without buffers, no copy is waited for within save.
    training.gpu.engine(torch.device("cuda", 0))
    driver("fail", "cuMemcpyDtoHAsync", 0, gpus.OUT_OF_MEMORY)
    training.save(optim=optim)
    training.step(optim)
    with pytest.raises(tierctl.SaveFailed, match="CUDA_ERROR_OUT_OF_MEMORY"):
        training.handle.wait()
    assert site.steps("host") == []


def test_a_checkpoint_is_sealed_though_no_step_follows(site):
    model = nn.Linear(4, 4)
    with tierctl.Checkpointer(site.policy(save=LAZY, host={})) as ckpt:
        ckpt.save(1, {"model": model, "optim": torch.optim.SGD(model.parameters())})
        wait_for(lambda: site.steps("host") == [1], "the checkpoint to be sealed")


@pytest.mark.parametrize("tiers", [{"host": {}, "nvme": {}}, {"nvme": {}}], ids=["pool", "ring"])
def test_a_run_on_the_host_alone_saves_each_step_as_it_was(site, tiers):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(4, 1)).to(
        memory_format=torch.channels_last
    )
    model.ballast = nn.Parameter(torch.zeros(1 << 23))
    state = {"model": model, "optim": torch.optim.AdamW(model.parameters(), fused=True)}
    model(torch.randn(2, 3, 3, 3)).sum().backward()
    expected = []
    with tierctl.Checkpointer(site.policy(save=LAZY, **tiers)) as ckpt:
        for step in range(3):
            expected.append(frozen(state))
            ckpt.save(step, state)
            state["optim"].step()
    for step in range(3):
        assert_same(tierctl.load(site.policy_file, step), expected[step])
