"""Replicas are stored once only if they are equal, and any rank's shard can make a checkpoint diverged."""

import json

import pytest

import tierctl
from support.ranks import node_policy, outcomes_of

pytestmark = pytest.mark.slow

HELPERS = """
    from support.training import frozen

    def local(value):
        if hasattr(value, "state_dict"):
            value = value.state_dict()
        if isinstance(value, dict):
            return {key: local(item) for key, item in value.items()}
        value = value.to_local() if isinstance(value, DTensor) else value
        return value.detach().clone() if isinstance(value, torch.Tensor) else value

    def tensors(state):
        owned = [*state["model"].parameters()]
        owned += [value for each in state["optim"].state.values() for value in each.values()]
        return [(t.to_local() if isinstance(t, DTensor) else t).data for t in owned]

    def round_trip(ckpt, step, state, is_eager=True):
        expected = local(state)
        ckpt.save(step, state)
        if not is_eager:
            ckpt.fence()
        for tensor in tensors(state):
            tensor.zero_()
        ckpt.wait()
        ckpt.restore(state)
        assert_same(local(state), expected)
"""


def run_ranks(site, nodes, program, **variables):
    outcomes = outcomes_of(site, nodes, HELPERS + program, **variables)
    assert not any(o.error or o.status for o in outcomes), "\n".join(o.traceback for o in outcomes)
    return outcomes


def warned(outcomes, words):
    return [warning for outcome in outcomes for warning in outcome.warnings if words in warning]


def manifest(site, step, run="run"):
    (copy,) = (copy for copy in site.copies("lustre", step) if copy.parent.name == run)
    return json.loads((copy / "manifest.json").read_text())


def test_ddp_replicas_are_stored_once_while_they_are_equal_and_for_each_rank_while_not(site):
    policies = {}
    for how in ("eager", "lazy", "streamed"):
        tiers = {"lustre": {}} if how == "streamed" else {"host": {}, "lustre": {}}
        policy = node_policy(site, {"snapshot": "lazy" if how == "lazy" else "eager"}, run=how, **tiers)
        policies[how] = policy.rename(site.folder / f"{how}.yaml")
    program = """
    torch.manual_seed(0)
    layers = nn.Linear(768, 1024), nn.BatchNorm1d(1024), nn.Linear(1024, 1)
    layers[2].bias.requires_grad_(False)
    model = DistributedDataParallel(nn.Sequential(*layers))
    state = {"model": model, "optim": (optim := torch.optim.AdamW(model.parameters()))}

    def step():
        optim.zero_grad()
        model(torch.randn(4, 768) + rank).square().mean().backward()
        optim.step()

    step()
    before = [tensor.clone() for tensor in tensors(state)]
    for how, policy in policies.items():
        with tierctl.Checkpointer(policy) as ckpt:
            round_trip(ckpt, 1, state, how != "lazy")
            if rank == 1:  # One bit, as a faulty GPU may flip it.
                layers[0].weight.data.view(torch.int32)[500, 300] ^= 1
            round_trip(ckpt, 2, state, how != "lazy")
            with model.no_sync():
                step()
            layers[2].bias.data += rank
            round_trip(ckpt, 3, state, how != "lazy")
            for tensor, value in zip(tensors(state), before):
                tensor.copy_(value)
            round_trip(ckpt, 4, state, how != "lazy")
    """
    warnings = warned(run_ranks(site, "aaa", program, policies=policies), "differs from its replica")
    weight = 768 * 1024 * 4
    for (how, policy), first, second in zip(policies.items(), warnings[::2], warnings[1::2], strict=True):
        assert first.startswith("step 2: model.module.0.weight on rank 1 differs from its replica on rank 0")
        assert second.startswith("step 3: ")
        assert [round(manifest(site, step, how)["bytes"] / weight) for step in (1, 2, 3, 4)] == [3, 5, 9, 3]
        assert tierctl.load(policy, 4, keys="model")
        with pytest.raises(tierctl.Mismatch, match=r"differed in model\.module\.0\.weight"):
            tierctl.load(policy, 2, keys="model")


def test_hsdp_replicas_and_replicated_dtensors_that_differ_come_back_to_their_ranks(site):
    node_policy(site, host={}, lustre={})
    program = """
    from torch.distributed.tensor import Replicate

    state = parallel_state("hsdp")
    train_on(state, [1], rank)
    mesh = init_device_mesh("cpu", (4,))
    state["norm"] = nn.Module()
    mean = DTensor.from_local(torch.full([3], 1.0 * rank), mesh, [Replicate()])
    state["norm"].register_buffer("mean", mean)
    state["copied"] = DTensor.from_local(torch.zeros(3), mesh, [Replicate()])
    with tierctl.Checkpointer(policy) as ckpt:
        round_trip(ckpt, 1, state)
        tensors(state)[0].add_(rank == 3)
        round_trip(ckpt, 2, state)
        state["copied"].to_local().add_(rank == 2)
        round_trip(ckpt, 3, state)
    """
    first, *_ = warnings = warned(run_ranks(site, "aabb", program), "differs from its replica")
    assert first.startswith("step 2: model.0.weight on rank 3 differs from its replica on rank 1")
    assert not any("norm" in warning for warning in warnings)
    assert tierctl.load(site.policy_file, 1)["norm"]["mean"].tolist() == [0, 0, 0]
    with pytest.raises(tierctl.Mismatch, match=r"differed in model\.0\.weight"):
        tierctl.load(site.policy_file, 2, keys="model")
    with pytest.raises(tierctl.Mismatch, match="differed in copied"):
        tierctl.load(site.policy_file, 3, keys="copied")


def test_a_lazy_sharded_snapshot_is_never_sealed_torn(site):
    node_policy(site, {"snapshot": "lazy"}, host={}, lustre={})
    program = """
    state, result = parallel_state("fsdp", width=768), []
    train_on(state, [1], rank)
    weight = next(state["model"].parameters())
    # One value, which no sample shows.
    writes = [lambda: weight.add_(1), lambda: weight.to_local()[7, 9].add_(1), lambda: weight.data.add_(1)]
    for step, write in enumerate(writes):
        ckpt = tierctl.Checkpointer(policy)
        ckpt.save(step, state)
        with torch.no_grad():
            write()
        with pytest.raises(tierctl.SaveFailed, match="model.0.weight was written to"):
            ckpt.close()
    """
    run_ranks(site, "aa", program)
    assert site.steps("lustre") == []


def test_any_ranks_shard_or_replica_makes_a_checkpoint_diverged_and_a_mask_survives_resharding(site):
    node_policy(site, host={}, lustre={})
    program = """
    def set_nonfinite(state, index, value, on):
        if rank in on:
            tensors(state)[index].view(-1)[0] = value

    state = parallel_state("fsdp")
    set_nonfinite(state, 1, -float("inf"), on=[1])
    with tierctl.Checkpointer(policy) as ckpt:
        ckpt.save(1, state)
        set_nonfinite(state, 2, float("nan"), on=[1])
        ckpt.save(2, state)
    state = parallel_state("ddp")
    with tierctl.Checkpointer(policy) as ckpt:
        ckpt.restore(state, checkpoint=1)
        ckpt.save(3, state).wait()
        set_nonfinite(state, 4, float("nan"), on=[0, 1])
        ckpt.save(4, state)
    """
    first, second = warned(run_ranks(site, "ab", program), "has diverged")
    assert first.startswith("step 2 has diverged: model.2.weight")
    assert second.startswith("step 4 has diverged: model.module.3.weight")
    assert manifest(site, 4)["exempt"] == ["model.0.bias"] and "diverged" not in manifest(site, 3)
