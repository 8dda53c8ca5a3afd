"""Megatron's own sharded state dicts in `state`."""

import pytest

from support.frameworks import assert_resumes_exactly, results_on, two_tiers
from support.manual import code_of

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]

IMPORTS = """
    from megatron.core.dist_checkpointing.mapping import *
    from frameworks.megatron.job import Training, assembled, with_padding_of
    from tierctl.integrations.megatron import training_state
"""


def test_a_models_dict_is_made_once_beside_the_distributed_optimizer(site):
    program = f"""{IMPORTS}
    run = Training(seed, overlap=True)
    gpt, optimizer = run.gpt, run.optimizer
    exec(code)
    state |= dict(sched=run.scheduler, others=dict(list(training_state(gpt).items())[1:]))
    with tierctl.Checkpointer(policy) as ckpt:
        restored = ckpt.restore(state)
        for step in range(restored.step + 1 if restored else 1, 7):
            run.step(step)
            if ckpt.due(step):
                ckpt.save(step, state)
            after_step(step)
        ckpt.wait()
    result = restored and (restored.step, restored.tier), (run.whole(), tierctl.load(policy, keys="model"))
    """
    assert_resumes_exactly(site, program, code=code_of("megatron#sharded-state-dicts"))


@pytest.mark.parametrize(
    ("kind", "saved_at", "restored_at"),
    [
        ("dp_reshardable", ("ab", {}), ("a", {})),
        ("fully_reshardable", ("ab", {"tp": 2}), ("ab", {"pp": 2})),
        (None, ("ab", {"pp": 2, "distributed": False}), ("ab", {"tp": 2, "distributed": False})),
    ],
)
def test_an_optimizers_own_dict_goes_back_through_load_state_dict(site, kind, saved_at, restored_at):
    program = f"""{IMPORTS}
    run = Training(bool(expected), **layout)
    for step in range(1, 2 if expected else 4):  # With torch's Adam, Megatron's dict needs a first step.
        run.step(step)
    with tierctl.Checkpointer(policy) as ckpt:
        state = run.sharded_dicts(kind, is_loading=bool(expected))
        if ckpt.restore(state):
            run.gpt.load_state_dict(state["model"][0])
            run.optimizer.load_state_dict(state["optim"])
            if size == 1:  # With more ranks, `close` would raise the error again.
                with pytest.raises(tierctl.Unsupported, match="optim .* already given to save or restore"):
                    ckpt.save(4, state)
            result = run.whole() | dict(scheduler=expected["scheduler"])
            assert_same(result, with_padding_of(result, expected))
            assert ckpt.restored.step == 3
        else:
            ckpt.save(3, state)
            result = run.whole()
    """
    two_tiers(site)
    expected = results_on(site, saved_at[0], program, kind=kind, layout=saved_at[1], expected=None)[0]
    results_on(site, restored_at[0], program, kind=kind, layout=restored_at[1], expected=expected)


def test_objects_common_values_and_a_factory_that_copies_restore_on_more_ranks(site):
    program = f"""{IMPORTS}
    import io

    whole = torch.arange(24.0).view(4, 6)
    own = whole.chunk(size, dim=1)[rank]
    weight = own.clone() if saving else torch.zeros_like(own)

    def transposed(key, tensor, replica_id, _):
        return dict(t=ShardedTensor.from_rank_offsets(key, tensor.T.clone(), (0, rank, size)))

    def extra(layer):
        content = io.BytesIO(b"layer %d, rank %d" % (layer, rank)) if saving else None
        return ShardedObject("extra", content, (2,), (layer,), replica_id=rank)

    state = dict(all=dict(
        weight=ShardedTensorFactory("w", weight, transposed, lambda parts: parts["t"].T),
        mixed=[extra(0), 7 if saving else 0, extra(1)],
        local=LocalNonpersistentObject(lambda: size),
        **(dict(iteration=5) if saving else dict()),
    ))
    with tierctl.Checkpointer(policy) as ckpt:
        if saving:
            ckpt.save(1, state)
        else:
            ckpt.restore(state)
            loaded = state["all"]
            assert loaded["weight"] is weight and torch.equal(weight, own)
            first, plain, second = loaded["mixed"]
            result = first.getvalue(), plain, second.getvalue(), loaded["local"](), loaded["iteration"]
    assert torch.equal(tierctl.load(policy, keys="all.tensors")["all"]["tensors"]["w"], whole.T)
    """
    two_tiers(site)
    results_on(site, "ab", program, saving=True)
    assert results_on(site, "abc", program, saving=False) == [
        (b"layer 0, rank %d" % source, 7, b"layer 1, rank %d" % source, 3, 5) for source in (0, 1, 0)
    ]


def test_changes_to_a_restored_dict_are_saved(site):
    program = f"""{IMPORTS}
    weight = torch.full((2,), float(rank))
    state = dict(all=dict(w=ShardedTensor.from_rank_offsets("w", weight, (0, rank, size)), iteration=1))
    with tierctl.Checkpointer(policy) as ckpt:
        ckpt.save(1, state)
        ckpt.restore(state)
        state["all"]["iteration"] += 1
        state["all"]["w"] += 2
        ckpt.save(2, state)
    saved = tierctl.load(policy)["all"]
    result = saved["tensors"]["w"].tolist(), saved["common"]
    """
    two_tiers(site)
    assert results_on(site, "ab", program) == [([2, 2, 3, 3], {"iteration": 2})] * 2


def test_an_optimizer_that_is_not_distributed_is_saved_for_each_rank(site):
    program = f"""{IMPORTS}
    with tierctl.Checkpointer(policy) as ckpt:
        for seed in (0, 1):
            run = Training(seed, tp=2, distributed=False)
            state = dict(model=run.gpt.sharded_state_dict(), optim=run.optimizer, sched=run.scheduler)
            if not ckpt.restore(state):
                run.step(1)
                ckpt.save(1, state)
                expected = run.whole()
    assert_same(run.whole(), expected)
    """
    two_tiers(site)
    results_on(site, "ab", program)
