"""torchao's tensor subclasses: float8 training, quantized weights and low-bit optimizers."""

import signal

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import tierctl
from support.ranks import node_policy, outcomes_of, results_of
from support.training import assert_same

FSDP = """
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    from torchao.float8 import precompute_float8_dynamic_scale_for_fsdp
    from torchao.float8.fsdp_utils import WeightWithDynamicFloat8CastTensor
    from torchao.optim import AdamW8bit

    torch.compile = lambda function, **_: function  # The optimizers would compile their steps.
    gather = dist.all_gather_single

    def gather_bytes(output, input, *arguments, **options):  # gloo has no float8.
        return gather(output.view(torch.uint8), input.view(torch.uint8), *arguments, **options)

    dist.all_gather_single = gather_bytes
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(96, 96, bias=False), nn.Linear(96, 96, bias=False))
    config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    convert_to_float8_training(model, config=config)
    fully_shard(model, mesh=init_device_mesh("cpu", (size,)))
    assert type(model[0].weight._local_tensor) is WeightWithDynamicFloat8CastTensor
    optims = [torch.optim.AdamW(model[0].parameters()), AdamW8bit(model[1].parameters())]
    state = {"model": model, "adam": optims[0], "adam8": optims[1]}

    def whole(tensor):
        pieces, local = [None] * size, tensor._local_tensor
        dist.all_gather_object(pieces, getattr(local, "_tensor", local).detach())
        return torch.cat(pieces)

    def values():
        found = {name: whole(parameter) for name, parameter in model.named_parameters()}
        return found | {"exp_avg": whole(optims[0].state[model[0].weight]["exp_avg"])}

    with tierctl.Checkpointer(policy) as ckpt:
        restored = ckpt.restore(state, skip=skip)
        result = {"tier": restored.tier, "restored": values()} if restored else {}
        for step in range(restored.step + 1 if restored else 1, last + 1):
            model.zero_grad()
            batch = torch.randn(16, 96, generator=torch.Generator().manual_seed(10 * step + rank))
            model(batch).square().mean().backward()
            for optim in optims:
                optim.step()
            precompute_float8_dynamic_scale_for_fsdp(model)
            if step == spoilt and rank:
                model[0].weight._local_tensor._tensor[0, 0] = torch.nan
            if step in (2, spoilt):
                ckpt.save(step, state)
                ckpt.wait()
                result[step] = values()
                dist.barrier()
                if kills:
                    os.kill(os.getpid(), signal.SIGKILL)
        if not skip:
            moment = optims[1].state[model[1].weight]["exp_avg"]
            assert type(moment._local_tensor).__name__ == "OptimState8bit"
        result["last"] = values()
"""


def run(site, nodes="aa", launch=results_of, **options):
    options = {"seed": 0, "last": 4, "skip": None, "spoilt": None, "kills": False} | options
    return launch(site, nodes, FSDP, **options)


def test_float8_training_with_8_bit_moments_resumes_exactly_after_a_kill(site):
    node_policy(site, lustre={"path": str(site.folder / "control")})
    control = run(site)[0]
    node_policy(site, {"snapshot": "lazy"}, host={}, lustre={})
    assert {outcome.status for outcome in run(site, launch=outcomes_of, kills=True)} == {-signal.SIGKILL}
    for tier in ("host", "lustre"):
        resumed = run(site, seed=1)[0]
        assert resumed["tier"] == tier
        assert_same([resumed["restored"], resumed["last"]], [control[2], control["last"]])
        site.wipe("host")


@pytest.mark.long
def test_float8_weights_are_resharded_and_exported_but_8_bit_moments_must_be_skipped(site):
    node_policy(site, lustre={})
    saved = run(site, last=2)[0][2]
    for outcome in run(site, "aaa", outcomes_of, seed=1):
        assert isinstance(outcome.error, tierctl.Mismatch) and "skip=['adam8']" in str(outcome.error)
    assert_same(run(site, "aaa", seed=1, skip="adam8")[0]["restored"], saved)
    site.cli("export", "2", "--to", "out")
    del saved["exp_avg"]
    assert_same(load_file(site.folder / "out" / "model.safetensors"), saved)


@pytest.mark.long
def test_a_nan_in_one_ranks_float8_weight_is_divergence(site):
    node_policy(site, lustre={})
    saved = run(site, last=3, spoilt=3)[0][2]
    assert_same(run(site, seed=1, last=0)[0]["restored"], saved)


@pytest.mark.long
def test_moments_that_are_quantized_on_only_some_ranks_are_refused(site):
    program = """
        from torchao.optim import AdamW8bit

        torch.compile = lambda function, **_: lambda *_: None  # Only the allocation of the state matters.
        model = fully_shard(nn.Linear(256, 31, bias=False), mesh=init_device_mesh("cpu", (size,)))
        model(torch.ones(1, 256)).sum().backward()
        (optim := AdamW8bit(model.parameters())).step()
        with tierctl.Checkpointer(policy) as ckpt:
            ckpt.save(1, {"model": model, "optim": optim})
    """
    node_policy(site, lustre={})
    for outcome in outcomes_of(site, "aa", program):
        assert "other sharded or replicated tensors" in str(outcome.error)
    assert not site.steps("lustre")


def quantized(name):
    from torchao import quantization

    def quantize(model):
        if name == "nf4":
            weight = quantization.to_nf4(model[1].weight.detach(), 64, 16)
            model[1].weight = nn.Parameter(weight, requires_grad=False)
        else:
            quantization.quantize_(model[1], getattr(quantization, name)())
        assert type(model[1].weight) is not nn.Parameter

    return quantize


@pytest.mark.long
@pytest.mark.parametrize(
    ("weights", "optimizer"),
    [("Int8WeightOnlyConfig", "AdamW8bit"), ("Float8WeightOnlyConfig", "AdamW4bit"), ("nf4", "AdamWFp8")],
)
def test_quantized_weights_and_moments_resume_exactly(site, monkeypatch, weights, optimizer):
    from torchao import optim

    monkeypatch.setattr(torch, "compile", lambda function, **_: function)

    def make(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64, bias=False))
        quantized(weights)(model)
        return {"model": model, "optim": getattr(optim, optimizer)(model[0].parameters())}

    def train(state):
        for _ in range(2):
            state["optim"].zero_grad()
            (loss := state["model"](torch.ones(2, 64)).square().sum()).backward()
            state["optim"].step()
        return loss.detach(), state["model"][0].weight.detach().clone()

    train(saved := make(0))
    with tierctl.Checkpointer(site.policy(lustre={})) as ckpt:
        ckpt.save(1, saved)
        expected = train(saved)
        for state in (make(1), saved):
            ckpt.restore(state)
            assert type(state["optim"].state[state["model"][0].weight]["exp_avg"]) is not torch.Tensor
            assert_same(train(state), expected)
    assert type(tierctl.load(site.policy_file)["model"]["1.weight"]) is type(saved["model"][1].weight)
    assert "tensor subclass" in site.cli("export", "1", "--to", "out", status=1).stderr
