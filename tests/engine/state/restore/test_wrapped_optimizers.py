"""Optimizer state comes back sharded as its parameter is, whatever holds the optimizer."""

import pytest

from support.ranks import results_of

pytestmark = pytest.mark.slow

PROGRAM = """
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

    class ByName:
        def __init__(self, model, optim):
            self.state_dict = lambda: get_optimizer_state_dict(model, optim)
            self.load_state_dict = lambda state: set_optimizer_state_dict(model, optim, state)

    class ByNumber:
        def __init__(self, model, optim):
            self.state_dict, self.load_state_dict = optim.state_dict, optim.load_state_dict

    def held(state, wrap):
        return state | {"optim": wrap(state["model"], state["optim"])}

    with tierctl.Checkpointer(policy) as ckpt:
        for step, (kind, wrap) in enumerate([("fsdp", ByName), ("fsdp", ByNumber), ("ddp", ByName)]):
            saved, resumed = parallel_state(kind), parallel_state("fsdp", seed=1)
            train_on(saved, range(2))
            ckpt.save(step, held(saved, wrap))
            resumed["model"](torch.ones(2, 16)).sum().backward()
            ckpt.restore(held(resumed, wrap))
            assert_same(gathered(resumed["optim"])["state"], gathered(saved["optim"])["state"])
            for state in (saved, resumed):
                train_on(state, range(2, 4))
            if kind == "fsdp":
                assert_same(gathered(resumed), gathered(saved))

        saved, resumed = parallel_state("fsdp"), parallel_state("fsdp", seed=1)
        train_on(saved, range(1))
        moments = saved["optim"].state[saved["model"][0].weight]
        moments["exp_avg"] = moments["exp_avg"].t().contiguous().t()
        ckpt.save(3, saved)
        ckpt.restore(resumed)
        found = resumed["optim"].state[resumed["model"][0].weight]["exp_avg"]
        assert found.to_local().stride() == moments["exp_avg"].to_local().stride() == (1, 16)
        assert_same(gathered(resumed), gathered(saved))

        for kind in ("ddp", "zero"):
            def make(order):
                model = nn.ModuleDict({name: nn.Linear(4, 4) for name in order})
                parameters, adam = model.parameters(), torch.optim.Adam
                if kind == "zero":
                    return {"model": model, "optim": ZeroRedundancyOptimizer(parameters, adam)}
                return {"model": DistributedDataParallel(model), "optim": adam(parameters)}

            saved, resumed = make("ab"), make("ba")
            for number, parameter in enumerate(saved["model"].parameters(), 1):
                parameter.grad = torch.full_like(parameter, number)
            saved["optim"].step()
            ckpt.save(step := 4 + (kind == "zero"), saved)
            ckpt.restore(resumed)
            moments = getattr(resumed["optim"], "optim", resumed["optim"]).state
            numbers = {name: number for number, (name, _) in enumerate(saved["model"].named_parameters(), 1)}
            named = resumed["model"].named_parameters()
            found = {name: moments[p]["exp_avg"].mean().item() for name, p in named if p in moments}
            assert len(found) == (2 if kind == "zero" else 4)
            assert found == pytest.approx({name: 0.1 * numbers[name] for name in found})
    result = True
"""


def test_sharded_optimizer_state_resumes_in_wrappers_with_its_strides_and_by_name(site):
    site.policy(nvme={})
    assert results_of(site, "aa", PROGRAM) == [True, True]
