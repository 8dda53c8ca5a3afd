"""Kills and resumes a loop with `training_state`, at the same layout."""

import pytest

from support.frameworks import assert_resumes_exactly, diverged_steps, results_on, two_tiers
from support.manual import code_of

IMPORTS = """
    from frameworks.megatron.job import Training, assembled
    from tierctl.integrations.megatron import training_state
"""
LOOP = f"""{IMPORTS}
    run = Training(seed, **layout)
    state = training_state(run.model, run.optimizer, run.scheduler)
    with tierctl.Checkpointer(policy) as ckpt:
        restored = ckpt.restore(state)
        for step in range(restored.step + 1 if restored else 1, 7):
            run.step(step)
            if ckpt.due(step):
                ckpt.save(step, state)
            after_step(step)
    result = restored and (restored.step, restored.tier), run.whole()
"""


def test_the_distributed_optimizer_resumes_exactly(site):
    assert_resumes_exactly(site, LOOP, layout={})


@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("layout", "save"),
    [
        pytest.param({"tp": 2, "distributed": False}, {}, id="tensor parallel, not distributed"),
        pytest.param({"pp": 2}, {}, id="pipeline"),
        pytest.param({"overlap": True}, {"snapshot": "lazy"}, id="lazy, with an overlapped gather"),
    ],
)
def test_other_setups_resume_exactly(site, layout, save):
    assert_resumes_exactly(site, LOOP, save=save, layout=layout)


@pytest.mark.long
def test_a_live_run_rolls_back_with_each_kind_of_optimizer(site):
    program = f"""{IMPORTS}
    scaled = dict(dtype=torch.float16, initial_loss_scale=4.0, loss_scale_window=2)
    kinds = [scaled, dict(dtype=torch.float32), dict(dtype=torch.float32, distributed=False), dict(frozen=2)]
    for number, kind in enumerate(kinds):
        run = Training(**kind)
        state = training_state(run.model, run.optimizer, run.scheduler)
        with tierctl.Checkpointer(policies[number]) as ckpt:
            for step in range(6):
                if step:
                    run.step(step)
                if step in (0, 3):  # At step 0, the optimizer has no state.
                    ckpt.save(step, state)
            expected = run.whole()
            for start in (3, 0):
                ckpt.restore(state, start)
                for step in range(start + 1, 6):
                    run.step(step)
                assert_same(run.whole(), expected, f"{{kind}} from {{start}}")
        assert expected["loss scales"] == {{16 if kind is scaled else 1}}
    """
    results_on(
        site,
        "ab",
        program,
        policies=[two_tiers(site, f"run{n}").rename(site.folder / f"{n}.yaml") for n in range(4)],
    )


@pytest.mark.long
def test_divergence_is_noticed_and_the_last_healthy_step_is_restored(site):
    program = f"""{IMPORTS}
    run = Training(tp=2)
    state = training_state(run.model, run.optimizer)
    weight = run.gpt.decoder.layers[1].mlp.linear_fc1.weight  # It comes through a factory.
    with tierctl.Checkpointer(policy) as ckpt:
        run.step(1)
        ckpt.save(1, state)
        if rank == 1:
            weight.data[-1, -1] = torch.nan
        ckpt.save(2, state)
        ckpt.wait()
        result = ckpt.restore(state).step, bool(weight.isfinite().all())
    """
    two_tiers(site)
    assert results_on(site, "ab", program) == [(1, True)] * 2
    assert diverged_steps(site) == [2]


@pytest.mark.long
def test_restoring_only_the_weights_resets_the_master_weights(site):
    program = f"""{IMPORTS}
    for distributed in (True, False):
        run = Training(distributed=distributed)
        with tierctl.Checkpointer(policy) as ckpt:
            if distributed:
                run.step(1)
                ckpt.save(1, training_state(run.model, run.optimizer, run.scheduler))
                saved = assembled(run.gpt.sharded_state_dict())
            run = Training(seed=1, distributed=distributed, lr=0.0)
            ckpt.restore(training_state(run.model, run.optimizer, run.scheduler), only="model")
        run.step(1)  # It copies the master weights to the model, unchanged.
        assert_same(assembled(run.gpt.sharded_state_dict()), saved)
    """
    two_tiers(site)
    results_on(site, "ab", program)


@pytest.mark.long
def test_master_weights_follow_their_weights_whatever_is_selected(site):
    program = f"""{IMPORTS}
    def whole_state(run):
        return training_state(run.model, run.optimizer)

    def with_dict(run):
        return dict(model=run.gpt.sharded_state_dict(), optim=run.optimizer)

    run, key = Training(), "decoder.layers.mlp.linear_fc1.weight"
    run.step(1)
    saved, fresh = (assembled(each.gpt.sharded_state_dict()) for each in (run, Training(seed=1)))
    with tierctl.Checkpointer(policy) as ckpt:
        ckpt.save(1, whole_state(run))
        for state_of, options, expected in [
            (whole_state, dict(skip="model.tensors." + key), saved | {{key: fresh[key]}}),
            (with_dict, dict(skip="model.tensors." + key), saved | {{key: fresh[key]}}),
            (whole_state, dict(only="optim"), fresh),
            (with_dict, dict(skip="optim"), saved),
        ]:
            ckpt.restore(state_of(run := Training(seed=1)), **options)
            for group in run.optimizer.param_groups:
                group["lr"] = 0.0
            run.step(2)  # It copies the master weights to the model, unchanged.
            assert_same(assembled(run.gpt.sharded_state_dict()), expected, str(options))
    """
    two_tiers(site)
    results_on(site, "ab", program)


@pytest.mark.long
def test_a_skipped_moment_of_a_new_optimizer_is_zero(site):
    program = f"""{IMPORTS}
    run, key = Training(), "decoder.final_layernorm.weight"
    run.step(1)
    expected = run.whole()
    expected["optimizer.state.exp_avg." + key].zero_()
    with tierctl.Checkpointer(policy) as ckpt:
        ckpt.save(1, training_state(run.model, run.optimizer, run.scheduler))
        run = Training(seed=1)
        torch.use_deterministic_algorithms(True)  # It fills uninitialised memory with NaNs.
        state = training_state(run.model, run.optimizer, run.scheduler)
        ckpt.restore(state, skip=f"optim.state.{{key}}.exp_avg")
    assert_same(run.whole(), expected)
    """
    two_tiers(site)
    results_on(site, "a", program)


@pytest.mark.long
def test_new_learning_rates_apply_only_if_the_scheduler_overrides_the_saved_ones(site):
    program = f"""{IMPORTS}
    run, result = Training(), []
    run.step(1)
    with tierctl.Checkpointer(policy) as ckpt:
        ckpt.save(1, training_state(run.model, run.optimizer, run.scheduler))
        for override in (False, True):
            run = Training(lr=1.0, override=override)
            ckpt.restore(training_state(run.model, run.optimizer, run.scheduler))
            result += [group["lr"] for group in run.optimizer.param_groups]
    """
    two_tiers(site)
    assert results_on(site, "a", program) == [pytest.approx([0.0095, 0.0095, 0.95, 0.95])]


@pytest.mark.long
def test_the_loop_of_the_manual_resumes(site):
    program = f"""{IMPORTS}
    os.chdir(os.path.dirname(policy))
    ends = []
    for seed, steps in ((0, 3), (1, 6)):
        run = Training(seed)
        model, optimizer, scheduler, train_step = run.model, run.optimizer, run.scheduler, run.step
        exec(code)
        ends.append((restored and restored.step, run.whole()["steps"]))
    result = ends
    """
    two_tiers(site)
    code = code_of("megatron#your-own-loop")
    assert results_on(site, "ab", program, code=code) == [[(None, [3]), (3, [6])]] * 2
