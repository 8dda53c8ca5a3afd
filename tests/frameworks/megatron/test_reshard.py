"""Restores at other layouts. The results are compared in Megatron's own format for resharding."""

import pytest
import torch
from safetensors.torch import load_file

from support.frameworks import results_on, two_tiers

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]

# Each layout restores what the previous one has saved, trains a step, and saves.
CHAIN = """
    from frameworks.megatron.job import Training, with_padding_of
    from tierctl.integrations.megatron import training_state

    for layout in layouts:
        run = Training(len(expected or ()), **layout)
        state = training_state(run.model, run.optimizer, run.scheduler)
        with tierctl.Checkpointer(policy) as ckpt:
            restored = ckpt.restore(state)
            assert bool(restored) == bool(expected)
            if restored:
                actual = run.whole()
                assert_same(actual, with_padding_of(actual, expected), str(layout))
            step = restored.step + 1 if restored else 1
            run.step(step)
            ckpt.save(step, state)
        expected = run.whole()
        assert expected["steps"] == [step]
    result = expected
"""


def run_chain(site, *launches):
    """Each launch is a number of ranks and their layouts. Returns the last state."""
    two_tiers(site)
    expected = None
    for ranks, layouts in launches:
        expected = results_on(site, "a" * ranks, CHAIN, layouts=layouts, expected=expected)[0]
    return expected


def test_tensor_pipeline_and_data_parallel_sizes_and_the_padding_change(site):
    on_four = [{"tp": 2}, {"pp": 2}, {"tp": 2, "pp": 2}, {}]
    on_two = [{}, {"tp": 2}, {"pp": 2, "chunks": 2}, {"overlap": True}]
    final = run_chain(site, (4, on_four), (2, on_two), (1, [{}]))
    assert final["steps"] == [9]

    site.cli("export", "latest", "--key", "model", "--to", site.folder / "weights")
    [exported] = map(load_file, (site.folder / "weights").glob("*.safetensors"))
    weights = {key: value for key, value in final.items() if key.startswith(("embedding", "decoder"))}
    assert exported.keys() == weights.keys()
    assert all(torch.equal(exported[key].double(), weights[key]) for key in weights)


def test_no_rank_gathers_to_save_or_to_reshard(site):
    program = """
    from frameworks.megatron.job import Training
    from support.collectives import Collectives
    from tierctl.integrations.megatron import training_state

    run, sent = Training(), Collectives()
    run.step(1)
    with tierctl.Checkpointer(policy) as ckpt:
        with sent:
            ckpt.save(1, training_state(run.model, run.optimizer))
        run = Training(tp=2)
        with sent:
            ckpt.restore(training_state(run.model, run.optimizer), only=["model", "optim"])
    # One rank reads each tensor that all hold whole, and broadcasts it.
    whole = [p.nbytes for p in run.gpt.parameters() if not getattr(p, "tensor_model_parallel", False)]
    assert 0 < sent.bytes <= sum(whole) < sum(each.nbytes for each in run.gpt.parameters()) / 4
    """
    two_tiers(site)
    results_on(site, "ab", program)


def test_the_extra_state_of_layers_follows_them_to_other_stages(site):
    """Transformer Engine's is a tensor of bytes, which is empty before the first step and differs by rank."""
    program = """
    from megatron.core.tensor_parallel import RowParallelLinear
    from frameworks.megatron.job import Training
    from tierctl.integrations.megatron import training_state

    RowParallelLinear.extra = torch.empty(0, dtype=torch.uint8)
    RowParallelLinear.get_extra_state = lambda self: self.extra
    RowParallelLinear.set_extra_state = lambda self, state: setattr(self, "extra", state)
    result = []
    with tierctl.Checkpointer(policy) as ckpt:
        for layout in ({"tp": 2}, {"tp": 2}, {"pp": 2}):
            gpt = Training(**layout).gpt
            state = training_state(gpt)
            if ckpt.restore(state):
                result.append([layer.mlp.linear_fc2.extra.tolist() for layer in gpt.decoder.layers])
                continue
            for layer in gpt.decoder.layers:
                layer.mlp.linear_fc2.extra = torch.tensor([layer.layer_number, rank], dtype=torch.uint8)
            ckpt.save(1, state)
    """
    two_tiers(site)
    for rank, (same, other) in enumerate(results_on(site, "ab", program)):
        assert same == [[layer, rank] for layer in (1, 2, 3, 4)]
        assert other == [[2 * rank + layer, 0] for layer in (1, 2)]


SCALED = {"dtype": torch.float16, "initial_loss_scale": 4.0, "loss_scale_window": 2}


@pytest.mark.parametrize("precision", [{}, SCALED], ids=["bf16", "fp16"])
def test_the_expert_parallel_size_changes(site, precision):
    run_chain(site, (2, [{"experts": 4, "ep": size} | precision for size in (2, 1, 2)]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_distributed_optimizer_and_the_plain_one_load_each_others_state(site, dtype):
    layouts = [{}, {"tp": 2, "distributed": False}, {"pp": 2}]
    run_chain(site, (2, [layout | {"dtype": dtype} for layout in layouts]))


def test_generators_that_were_alike_do_not_go_to_ranks_that_must_differ(site):
    """Data-parallel ranks have the same seeds. Tensor-parallel ranks with one state would drop out alike."""
    program = """
    from frameworks.megatron.job import Training, tensor_parallel
    from tierctl.integrations.megatron import training_state

    def generators():
        states = tensor_parallel.get_cuda_rng_tracker().get_states()
        return {name: state.clone() for name, state in states.items()} | {"global": torch.get_rng_state()}

    with tierctl.Checkpointer(policy) as ckpt:
        ckpt.save(1, training_state(Training().gpt))
        saved = generators()
        for layout in ({"tp": 2}, {"pp": 2}, {}):
            state, before = training_state(Training(5, **layout).gpt), generators()
            ckpt.restore(state)
            assert_same(generators(), before if layout else saved, str(layout))
    """
    two_tiers(site)
    results_on(site, "aa", program)
