"""An Accelerator in the state, on real ranks. tests/frameworks/deepspeed has its tests with DeepSpeed."""

import textwrap

import pytest
from safetensors.torch import load_file

from support.frameworks import assert_resumes_exactly, diverged_steps, outcomes_on, results_on, two_tiers
from support.manual import code_of
from support.ranks import node_policy
from support.torchrun import EXAMPLES, crash_without_torchrun, without_torchrun
from support.training import assert_same

long = pytest.mark.long
pytestmark = pytest.mark.timeout(540)


def with_job(program):
    return "from frameworks.accelerate.job import *\n" + textwrap.dedent(program)


def run(site, nodes, program, **variables):
    return results_on(site, nodes, with_job(program), **variables)


def nodes_for(kind):
    return "a" if kind == "plain" else "ab"


@pytest.mark.parametrize("kind", ["fsdp2", *(pytest.param(k, marks=long) for k in ("plain", "ddp", "fsdp1"))])
def test_a_run_that_is_killed_in_mid_epoch_resumes_bit_equal(site, kind):
    program = """
        training = Training(kind, seed)
        with tierctl.Checkpointer(policy) as ckpt:
            restored = ckpt.restore(training.state)
            for step in range(restored.step + 1 if restored else 1, 7):
                training.step()
                if ckpt.due(step):
                    ckpt.save(step, training.state)
                after_step(step)
        result = restored and (restored.step, restored.tier), training.whole()
    """
    save = {"snapshot": "lazy"} if kind == "ddp" else {}
    assert_resumes_exactly(site, with_job(program), nodes_for(kind), save, kind=kind)


@long
@pytest.mark.parametrize(
    ("kind", "later_jobs"),
    [
        ("fsdp2", [("abc", "fsdp2"), ("ab", "ddp")]),
        ("ddp", [("abc", "fsdp2"), ("a", "plain")]),
        ("fsdp1", [("abc", "fsdp1")]),
    ],
)
def test_another_layout_and_the_export_have_the_same_state(site, kind, later_jobs):
    two_tiers(site)
    program = """
        training = Training(kind).step(3)
        with tierctl.Checkpointer(policy) as ckpt:
            ckpt.save(3, training.state)
        result = training.whole()
    """
    saved, _ = run(site, "ab", program, kind=kind)
    site.cli("export", "--key", "accelerator", "--to", "exported")
    assert_same(dict(sorted(load_file(site.folder / "exported/model.safetensors").items())), saved["weights"])

    program = """
        training = Training(kind, seed=1, is_reversed=True)
        training.accelerator.scaler = None
        with tierctl.Checkpointer(policy) as ckpt:
            ckpt.restore(training.state)
        result = training.whole()
    """
    for nodes, later_kind in later_jobs:
        outcomes = outcomes_on(site, nodes, with_job(program), kind=later_kind)
        for outcome in outcomes:
            assert not outcome.error, outcome.traceback
            assert_same(outcome.result, saved, later_kind)
        assert any("starts that epoch again" in line for line in outcomes[0].warnings) == (len(nodes) != 2)


@long
def test_skipped_moments_stay_as_they_are_under_fsdp1(site):
    two_tiers(site)
    program = """
        saved, training = Training("fsdp1").step(2), Training("fsdp1", seed=1).step()
        expected = saved.whole() | {"moments": training.whole()["moments"]}
        with tierctl.Checkpointer(policy) as ckpt:
            ckpt.save(2, saved.state)
            ckpt.restore(training.state, skip="accelerator.optimizers.0.state")
        assert_same(training.whole(), expected)
    """
    run(site, "ab", program)


@long
def test_ddps_replicas_are_stored_once(site):
    two_tiers(site)
    program = """
        accelerator = new_accelerator("ddp")
        model = accelerator.prepare(nn.Sequential(nn.Linear(1000, 500), nn.Linear(500, 1000)))
        with tierctl.Checkpointer(policy) as ckpt:
            ckpt.save(1, {"accelerator": accelerator})
    """
    run(site, "ab", program)
    [copy] = site.copies("lustre")
    assert [round(part.stat().st_size / 1e6) for part in copy.glob("*.safetensors")] == [2, 2]


@long
@pytest.mark.parametrize("kind", ["plain", "ddp"])
def test_each_kind_of_loader_continues_exactly(site, kind):
    node_policy(site, host={})
    program = """
        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                return iter(DATA)

        def seeded(**options):
            return DataLoader(DATA, 2, shuffle=True, generator=torch.Generator().manual_seed(3), **options)

        epoch, unseedable = 8 // size, {"use_seedable_sampler": False}
        anywhere, stateless = (0, epoch, epoch + 2), unseedable | {"use_stateful_dataloader": False}
        settings = {
            "shuffled": (None, {}, anywhere),
            "accumulating": (None, {"accumulation": 2}, [epoch, epoch + 2]),
            "own generator": (seeded, {}, anywhere),
            "workers": (lambda: DataLoader(DATA, 2, shuffle=True, num_workers=1), {}, (0, 2, *anywhere[1:])),
            "persistent": (lambda: seeded(num_workers=1, persistent_workers=True), stateless, [epoch]),
            "dispatched": (lambda: DataLoader(Stream(), 2), {}, anywhere),
            "stateless": (None, stateless, [epoch]),
            "stateless with a generator": (seeded, stateless, [epoch]),
        }
        if size == 1:
            settings["torchdata"] = lambda: StatefulDataLoader(DATA, 2, shuffle=True), unseedable, anywhere
        end, number = 2 * epoch + 2, 0
        with tierctl.Checkpointer(policy) as ckpt:

            def started(loader, options):
                training = Training(kind, 0, loader, **options)
                ckpt.restore(training.state, only=[])
                return training

            for name, (loader, options, steps) in settings.items():
                control = started(loader, options).step(end)
                expected = control.whole()
                for step in steps:
                    ckpt.save(number := number + 1, started(loader, options).step(step).state)
                    resumed = Training(kind, 1, loader, **options)
                    ckpt.restore(resumed.state)
                    assert_same(resumed.step(end - step).seen, control.seen[step:], f"{name} at {step}")
                    assert_same(resumed.whole(), expected, f"{name} at {step}")
        with pytest.raises(tierctl.Unsupported, match="call restore"), tierctl.Checkpointer(policy) as ckpt:
            ckpt.save(number + 1, Training(kind, 0, settings["workers"][0]).step(2).state)
    """
    run(site, nodes_for(kind), program, kind=kind)


@long
@pytest.mark.parametrize("kind", ["fsdp2", "ddp", "fsdp1"])
def test_a_nan_is_noticed_and_latest_goes_back(site, kind):
    two_tiers(site)
    program = """
        training = Training(kind)
        with tierctl.Checkpointer(policy) as ckpt:
            ckpt.save(1, training.step().state)
            training.step()
            if rank == 1 or kind == "ddp":
                last = list(training.model.parameters())[-1]
                getattr(last, "_local_tensor", last.data).view(-1)[0] = float("nan")
            ckpt.save(2, training.state)
            result = ckpt.restore(training.state).step, training.counter.count
    """
    assert run(site, "ab", program, kind=kind) == [(1, 1)] * 2
    assert diverged_steps(site) == [2]


@long
def test_what_would_not_resume_rightly_is_refused(site):
    two_tiers(site)
    program = """
        def assert_refused(training, message):
            with pytest.raises(tierctl.Unsupported, match=message), tierctl.Checkpointer(policy) as ckpt:
                ckpt.save(1, training.state)

        for when in ("save", "load"):
            training = Training("ddp")
            getattr(training.accelerator, f"register_{when}_state_pre_hook")(print)
            assert_refused(training, "pre-hook.*save_dir")
        assert_refused(Training("ddp", accumulation=2).step(), "accumulating gradients")
        for loader in (DataLoader, StatefulDataLoader):
            training = Training("ddp", 0, lambda: loader(DATA, 2, shuffle=True), use_seedable_sampler=False)
            assert_refused(training, "use_seedable_sampler=True")
        del (training := Training("ddp")).accelerator._custom_objects
        assert_refused(training, "no attribute _custom_objects.*Accelerate 1.16")

        with tierctl.Checkpointer(policy) as ckpt:
            ckpt.save(1, Training("ddp").step().state)
            for change in (list.clear, lambda objects: objects.append(Counter())):
                training = Training("ddp", seed=1)
                change(training.accelerator._custom_objects)
                before = in_order(training.model.state_dict())
                with pytest.raises(tierctl.Mismatch, match="objects, and the checkpoint has 1"):
                    ckpt.restore(training.state)
                assert_same(in_order(training.model.state_dict()), before)
            ckpt.restore(training.state, skip="accelerator.objects")
            assert (training.accelerator.step, training.counter.count) == (1, 0)
            training.accelerator.register_load_state_pre_hook(print)
            with pytest.raises(tierctl.Error, match="pre-hook"):
                ckpt.restore(training.state, skip="accelerator.objects")
    """
    run(site, "ab", program)


@long
def test_the_manuals_loop_resumes(site):
    two_tiers(site)
    program = """
        os.chdir(os.path.dirname(policy))
        for seed, steps in enumerate((3, 6)):
            training = Training("ddp", seed)
            accelerator, train_step = training.accelerator, lambda: training.step() and 0.5
            exec(code)
        assert len(training.seen) == 3
        assert_same(training.whole(), Training("ddp").step(6).whole())
    """
    run(site, "ab", program, code=code_of("accelerate#accelerate"))


@long
def test_the_example_resumes_after_a_kill(site, monkeypatch):
    def command(run):
        policy = site.policy({"every": "5 steps"}, run=run, lustre={})
        return EXAMPLES / "accelerate_loop.py", policy, "--steps=20"

    settings = {"ACCELERATE_USE_CPU": "true", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    for name, value in settings.items():  # As from `accelerate launch --cpu`. The process group exists.
        monkeypatch.setenv(name, value)
    control = without_torchrun(site, "aa", *command("control"))
    crash_without_torchrun(site, "aa", *command("run"), at_step=16)
    first, *resumed = without_torchrun(site, "aa", *command("run"))
    assert first in ("resumed step 10 from lustre", "resumed step 15 from lustre")
    assert len({*control}) == 20 and resumed == control[int(first.split()[2]) :]


@long
def test_the_first_step_has_all_its_batches_when_their_number_changes(site):
    program = """
        with tierctl.Checkpointer(policy) as ckpt:
            ckpt.save(1, Training("plain", accumulation=3).step(3).state)
            ckpt.restore((training := Training("plain", accumulation=4)).state)
            result = [training.step().accelerator.sync_gradients for _ in range(4)]
    """
    two_tiers(site)
    assert run(site, "a", program) == [[False, False, False, True]]
