"""What cannot be restored exactly is refused, with a remedy."""

import pytest

from support.frameworks import outcomes_on, results_on, two_tiers
from tierctl import Unsupported

pytestmark = pytest.mark.long

IMPORTS = """
    from unittest import mock
    from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor
    from megatron.core.optimizer import DistributedOptimizer
    from megatron.core.optimizer.layer_wise_optimizer import LayerWiseDistributedOptimizer
    from torch.testing._internal.two_tensor import TwoTensor
    from frameworks.megatron.job import Training
    from tierctl.integrations.megatron import training_state

    def refused(error, match, call, *arguments):
        with pytest.raises(error, match=match):
            call(*arguments)
"""


def test_what_a_save_refuses(site):
    program = f"""{IMPORTS}
    run, ckpt = Training(), tierctl.Checkpointer(policy)
    [distributed] = run.optimizer.chained_optimizers
    state = dict(model=run.gpt.sharded_state_dict(), optim=run.optimizer)

    for setting in ("optimizer_cpu_offload", "optimizer_cuda_graph", "use_precision_aware_optimizer"):
        with mock.patch.object(distributed.config, setting, True):
            refused(tierctl.Unsupported, setting + ".* own sharded_state_dict", ckpt.save, 1, state)
            refused(tierctl.Unsupported, setting, training_state, run.model, run.optimizer)
    with mock.patch.object(run.model[0].ddp_config, "use_megatron_fsdp", True):
        refused(tierctl.Unsupported, "Megatron-FSDP", ckpt.save, 1, state)

    range_map = DistributedOptimizer._get_model_param_range_map
    del DistributedOptimizer._get_model_param_range_map
    refused(tierctl.Unsupported, "no attribute _get_model_param_range_map.*0.21", ckpt.save, 1, state)
    DistributedOptimizer._get_model_param_range_map = range_map

    refused(tierctl.UsageError, "takes a Megatron model", training_state, nn.Linear(1, 1))
    refused(tierctl.Unsupported, "all of the model's chunks", training_state, Training().gpt, run.optimizer)
    empty = ShardedTensor.from_rank_offsets("w", torch.ones(1)).without_data()
    refused(tierctl.Unsupported, "w has no data", ckpt.save, 1, dict(model=empty))

    wrapped = ShardedTensor.from_rank_offsets("w", TwoTensor(torch.ones(1), torch.ones(1)))
    refused(tierctl.Unsupported, "w is a TwoTensor.* quantized", ckpt.save, 1, dict(model=wrapped))
    run.optimizer.__class__ = LayerWiseDistributedOptimizer
    refused(tierctl.Unsupported, "LayerWiseDistributedOptimizer cannot be mapped", ckpt.save, 1, state)

    run = Training(distributed=False)
    refused(tierctl.Unsupported, "before its first step", ckpt.save, 1, run.sharded_dicts())
    run.step(1)
    factored = training_state(run.model, run.optimizer)
    with mock.patch.dict(next(iter(run.optimizer.optimizer.state.values())), row=torch.ones(1)):
        refused(tierctl.Unsupported, "row that is not a tensor like its parameter", ckpt.save, 1, factored)

    state = run.sharded_dicts()
    ckpt.save(1, state)
    run.step(2)
    refused(tierctl.Unsupported, "already given .* just before each save", ckpt.save, 2, state)
    ckpt.close()
    """
    two_tiers(site)
    results_on(site, "a", program)
    assert site.steps("lustre") == [1]


def test_a_restore_that_does_not_fit_changes_nothing(site):
    program = f"""{IMPORTS}
    run, ckpt = Training(frozen=2), tierctl.Checkpointer(policy)
    run.step(1)
    ckpt.save(1, training_state(run.model, run.optimizer))
    for settings, problem in (
        (dict(), "no optimizer state for decoder.layers.*/1"),
        (dict(frozen=2, decoupled_weight_decay=False), "by Adam here, but by AdamW"),
    ):
        run = Training(seed=1, **settings)
        before = [parameter.clone() for parameter in run.gpt.parameters()]
        refused(tierctl.Mismatch, problem, ckpt.restore, training_state(run.model, run.optimizer))
        assert all(map(torch.equal, before, run.gpt.parameters())) and not run.optimizer.optimizer.state

    state = dict(model=[run.gpt.sharded_state_dict(), ShardedObject("new", 1, (1,), (0,))])
    refused(tierctl.Mismatch, "objects.new/shard_0_1", ckpt.restore, state)
    ckpt.restore(state, skip="model.objects.new/shard_0_1")
    assert state["model"][1] == 1 and not all(map(torch.equal, before, run.gpt.parameters()))
    ckpt.close()
    """
    two_tiers(site)
    results_on(site, "a", program)


def test_a_missing_pipeline_layer_is_refused_by_name(site):
    program = f"""{IMPORTS}
    model = Training(pp=2).gpt.sharded_state_dict()
    if rank == 1:
        del model["decoder.layers.0.mlp.linear_fc2.weight"]
    with tierctl.Checkpointer(policy) as ckpt:
        ckpt.save(1, dict(model=model))
    """
    two_tiers(site)
    for outcome in outcomes_on(site, "ab", program):
        assert isinstance(outcome.error, Unsupported), outcome.traceback
        assert "decoder.layers.mlp.linear_fc2.weight" in str(outcome.error)
    assert site.steps("lustre") == []


def test_an_optimizer_that_counts_steps_for_each_group_gets_them_back(site):
    """FusedAdam does that. It needs a GPU, so a small optimizer takes its place."""
    program = f"""{IMPORTS}
    class GroupCounter(torch.optim.SGD):
        def step(self):
            super().step()
            for group in self.param_groups:
                group["step"] = group.get("step", 0) + 1

    with tierctl.Checkpointer(policy) as ckpt:
        for pp in (2, 1):
            gpt = Training(pp=pp, dtype=torch.float32, distributed=False).gpt
            optimizer = GroupCounter(gpt.parameters(), lr=0.1)
            state = training_state(gpt, optimizer)
            if not ckpt.restore(state):
                optimizer.step(), optimizer.step()
                ckpt.save(2, state)
    result = optimizer.param_groups[0]["step"]
    """
    two_tiers(site)
    assert results_on(site, "ab", program) == [2, 2]
