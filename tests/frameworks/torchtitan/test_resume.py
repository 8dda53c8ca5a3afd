"""torchtitan's Trainer resumes from the tiers, after a kill, a signal or a NaN, and at another size."""

import pytest

from support.commands import listed
from support.frameworks import assert_resumes_exactly, diverged_steps, outcomes_on, results_on, two_tiers
from support.ranks import steps_on
from support.training import assert_same

pytestmark = pytest.mark.timeout(900)


def test_a_killed_run_resumes_bit_equal_from_memory_and_from_the_shared_tier(site):
    program = """
        from frameworks.torchtitan.job import *

        def draw_and_continue(step, engine):
            if step > 3:
                draws.append(torch.rand(()))
            after_step(step)

        draws = []
        engine = trained(new_config(policy, seed=seed, ema=True), draw_and_continue)
        result = restored_by(engine), whole_state(engine) | {"draws": draws}
    """
    assert_resumes_exactly(site, program)


@pytest.mark.long
def test_a_run_resumes_at_other_sizes_with_equal_weights_and_optimizer_state(site):
    two_tiers(site)
    save = """
        from frameworks.torchtitan.job import *
        result = whole_state(trained(new_config(policy, steps=3, ema=True)))
    """
    resume = """
        from frameworks.torchtitan.job import *
        with pytest.raises(tierctl.Mismatch, match="dataloader.*exclude_from_loading"):
            trained(new_config(policy, steps=3, seed=1, ema=True))
        options = {"seed": 1, "ema": True, "exclude_from_loading": ["dataloader"]}
        result = whole_state(trained(new_config(policy, steps=3, **options)))
        if size == 1:
            assert trained(new_config(policy, steps=4, **options)).num_completed_steps == 4
    """
    saved = results_on(site, "ab", save)[0]
    assert saved["step"] == 3 and all(state["exp_avg"].any() for state in saved["moments"].values())
    for nodes in ("abcd", "a"):
        for restored in results_on(site, nodes, resume):
            assert_same(restored, saved)
    assert max(listed(site)) == 4


@pytest.mark.long
def test_a_nan_in_one_shard_marks_the_checkpoint_and_the_run_resumes_before_it(site):
    two_tiers(site)
    diverge = """
        from frameworks.torchtitan.job import *

        def poison(*_):
            if rank == 1:
                next(engine.model_parts[0].parameters()).detach().to_local()[0, 0] = float("nan")

        def poison_step_4(step, found):
            globals()["engine"] = found
            if step == 3:
                found.optim.optimizers.register_step_post_hook(poison)

        trained(new_config(policy, steps=4), poison_step_4)
    """
    results_on(site, "ab", diverge)
    assert diverged_steps(site) == [4]
    resume = "from frameworks.torchtitan.job import *\nresult = restored_by(trained(new_config(policy, 3)))"
    assert results_on(site, "ab", resume) == [(3, "lustre")] * 2


@pytest.mark.long
def test_a_signal_to_one_rank_saves_to_the_shared_tier_and_ends_the_loop_on_all(site, monkeypatch):
    monkeypatch.setenv("TIERCTL_OUTCOME_FILE", str(site.folder / "outcome"))
    two_tiers(site, every="1000 steps", on_signal="SIGUSR1", grace="5m")
    program = """
        from frameworks.torchtitan.job import *

        def signal_rank_1(step, engine):
            result.append(step)
            if (step, rank) == (1, 1):
                os.kill(os.getpid(), signal.SIGUSR1)

        result = []
        with pytest.raises(SystemExit, match="143"):
            trained(new_config(policy, steps=200), signal_rank_1)
    """
    first, second = results_on(site, "ab", program)
    saved = first[-1] + 1
    assert first == second and site.steps("lustre") == [saved]
    assert (site.folder / "outcome").read_text() == f"preempted {saved}\n"


@pytest.mark.long
def test_an_error_in_a_step_fails_the_job_and_leaves_the_last_save_in_memory(site, monkeypatch):
    monkeypatch.setenv("TIERCTL_OUTCOME_FILE", str(site.folder / "outcome"))
    two_tiers(site)
    program = """
        from frameworks.torchtitan.job import *
        trained(new_config(policy), lambda step, engine: 1 / (4 - step))
    """
    assert [type(outcome.error) for outcome in outcomes_on(site, "ab", program)] == [ZeroDivisionError] * 2
    assert (site.folder / "outcome").read_text() == "failed 3\n"
    assert steps_on(site, "host", "a") == steps_on(site, "host", "b") == [3]


@pytest.mark.long
def test_snapshots_are_lazy_and_the_trainers_hook_fences_an_update_that_runs_no_optimizer_hook(site):
    two_tiers(site)
    program = """
        from frameworks.torchtitan.job import *

        def replay_a_cuda_graph(step, engine):
            if step == 3:
                # A rank's weights alone are too small for a lazy snapshot, so the moments are in it too.
                assert engine.checkpointer.ckpt._runtime.saver.fence
                expected.extend(parameter.to_local().clone() for parameter in engine.optim.parameters)
                engine.optim.step = lambda *_, **__: [p.detach().add_(1) for p in engine.optim.parameters]
                engine.optim_step()

        expected = []
        trained(new_config(policy, steps=3), replay_a_cuda_graph)
        engine = trained(new_config(policy, steps=3, seed=1))
        assert_same([parameter.to_local().clone() for parameter in engine.optim.parameters], expected)
        result = restored_by(engine)
    """
    assert results_on(site, "ab", program) == [(3, "lustre")] * 2


@pytest.mark.long
def test_virtual_pipeline_stages_resume_in_another_split_with_the_data_position(site):
    """The Trainer's pipelines need a later torch, so this builds the manager and its components itself."""
    two_tiers(site)
    program = """
        from frameworks.torchtitan.job import *

        torch.manual_seed(size + rank)
        config = new_config(policy)
        parts = [nn.ModuleDict({str(n): nn.Linear(4, 4) for n in layers}) for layers in stages[rank]]
        optimizers = config.optim.optimizer.build(model_parts=parts)
        loader = config.dataloader.build(
            dp_world_size=2, dp_rank=rank % 2, tokenizer=config.tokenizer.build(tokenizer_path=""),
            max_context_length=32, num_tokens_per_microbatch=32,
        )
        manager = config.checkpointer.build(
            model_parts=parts, optimizers=optimizers, ema=None, extra_states={"dataloader": loader},
            lr_schedulers=config.optim.lr_scheduler.build(optimizers=optimizers, training_steps=9),
            sd_adapter=None, base_folder=config.dump_folder,
        )
        weights = {name: p for part in parts for name, p in part.named_parameters()}
        if is_new := not manager.load():
            for name, parameter in weights.items():
                torch.manual_seed(int(name[0]))
                parameter.grad = torch.rand_like(nn.init.normal_(parameter))
            optimizers.step()
            next(iter(loader))
            manager.save(3)
        moments = moments_of(optimizers)
        result = {name: (gathered(p), moments[name]) for name, p in weights.items()}, next(iter(loader)).input
        if is_new:
            weights["3.bias" if rank > 1 else "0.bias"].data[0] = float("inf")
            manager.save(6)
        manager.close()
        loader.close()
    """
    saved = results_on(site, "aabb", program, stages=[[[0], [2]]] * 2 + [[[1], [3]]] * 2)
    assert diverged_steps(site) == [6]
    restored = results_on(site, "ab", program, stages=[[[0, 1], [2, 3]]] * 2)
    for rank, (state, batch) in enumerate(restored):
        assert_same(dict(sorted(state.items())), dict(sorted((saved[0][0] | saved[2][0]).items())))
        assert_same(batch, saved[rank][1])
    assert not restored[0][1].equal(restored[1][1])
