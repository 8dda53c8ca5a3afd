"""TieredCallback in Megatron's own loop, through the example."""

import signal
import sys

import pytest

from support.frameworks import assert_resumes_exactly, outcomes_on, results_on, two_tiers
from support.manual import code_of
from support.torchrun import EXAMPLES, Launch
from support.training import assert_same
from tierctl import Unsupported

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]

# It runs the example's `main`, with one more callback.
PRETRAIN = f"""
    import sys
    sys.path.insert(0, "{EXAMPLES}")
    import megatron_pretrain as example
    from megatron.training.callbacks import Callback
    from frameworks.megatron.job import assembled

    class Observer(Callback):
        def on_train_start(self, context):
            self.losses, self.first = dict(), self.whole(context)

        def on_train_step_end(self, context):
            self.losses[context.train_state.iteration + 1] = [float(v) for v in context.loss_dict.values()]
            after_step(context.train_state.iteration + 1)

        def on_train_end(self, context):
            self.last = self.whole(context)

        def whole(self, context):
            model = [chunk.module.module.sharded_state_dict() for chunk in context.model]
            metadata = dict(distrib_optim_sharding_type="fully_reshardable")
            has_state = context.optimizer.optimizer.state
            optim = context.optimizer.sharded_state_dict(model, metadata=metadata) if has_state else dict()
            progress = context.train_state.state_dict(), context.scheduler.state_dict()
            return assembled([model, optim]) | dict(progress=progress)

    def pretrain(*arguments, callbacks, real=example.pretrain):
        observer.tiered = callbacks[0]
        real(*arguments, callbacks=[*callbacks, observer])

    observer, example.pretrain = Observer(), pretrain
    sys.argv = ["example", "--policy", policy, "--train-iters", "6", "--make-vocab-size-divisible-by", "32"]
    sys.argv += options.split()
"""
NO_HOOK = """
    def after_step(step):
        pass
"""


@pytest.mark.parametrize("options", ["", "--overlap-grad-reduce --overlap-param-gather"])
def test_pretrain_resumes_exactly(site, options):
    program = f"""{PRETRAIN}
    example.main()
    restored = observer.tiered.ckpt.restored
    losses = [observer.losses[step] for step in (4, 5, 6)]
    result = restored and (restored.step, restored.tier), (observer.last, losses)
    """
    assert_resumes_exactly(site, program, options=options)


def test_a_preempted_pretrain_resumes_at_other_sizes(site):
    program = f"""{PRETRAIN}
    def after_step(step):
        if step == signal_at and rank == 0:
            os.kill(os.getpid(), signal.SIGTERM)

    try:
        example.main()
    except SystemExit as exit:
        assert signal_at and not exit.code
    if expected:
        assert_same(observer.first, expected)
    result = observer.last
    """
    two_tiers(site, every="100 steps", on_signal="SIGTERM", grace="200s")
    pipeline = "--pipeline-model-parallel-size 2"
    stopped = results_on(site, "ab", program, options=pipeline, signal_at=1, expected=None)[0]
    step = int(stopped["progress"][0]["step"])
    assert 1 <= step <= 3 and site.steps("lustre") == [step]
    assert "lm loss" in site.json("ls")[0]["metrics"]

    results_on(
        site, "ab", program, options="--tensor-model-parallel-size 2", signal_at=None, expected=stopped
    )
    assert site.steps("lustre") == [step, 6]


def test_a_preempted_pretrain_saves_before_it_evaluates(site):
    program = f"""{PRETRAIN}
    Observer.on_train_step_start = lambda *_: os.kill(os.getpid(), signal.SIGTERM)
    Observer.on_eval_start = lambda *_: (observer.tiered.ckpt.wait(), os.kill(os.getpid(), signal.SIGKILL))
    example.datasets = lambda sizes: (torch.randint(9, (99, 9)), torch.randint(9, (99, 9)), None)
    {NO_HOOK}
    example.main()
    """
    two_tiers(site, every="100 steps", on_signal="SIGTERM", grace="200s")
    [outcome] = outcomes_on(site, "a", program, options="--eval-iters 1 --eval-interval 1")
    assert outcome.status == -signal.SIGKILL, outcome.traceback
    assert site.steps("lustre") == [1]


def test_megatrons_own_checkpoint_is_the_starting_point_until_the_run_has_one(site):
    program = f"""{PRETRAIN}{NO_HOOK}
    example.main()
    weights = lambda whole: dict(item for item in whole.items() if item[0].startswith("decoder"))
    result = weights(observer.first), weights(observer.last), list(observer.losses)
    """
    two_tiers(site, "base")
    folder = site.folder / "own"
    [(_, base, _)] = results_on(
        site, "a", program, options=f"--train-iters 1 --save {folder} --save-interval 1"
    )

    two_tiers(site)
    tuning = f"--load {folder} --finetune --train-iters"
    [(first, tuned, steps)] = results_on(site, "a", program, options=f"{tuning} 2")
    assert_same((first, steps), (base, [1, 2]))
    [(first, _, steps)] = results_on(site, "a", program, options=f"{tuning} 3 --override-opt-param-scheduler")
    assert_same((first, steps), (tuned, [3]))


def test_the_callback_passes_on_events_and_tags(site):
    program = f"""{PRETRAIN}
    from functools import partial

    def after_step(step):
        tags["after"] = str(step)

    events, tags = [], dict()
    example.TieredCallback = partial(example.TieredCallback, on_event=events.append, tags=tags)
    example.main()
    result = [event.step for event in events if event.action == "save"]
    """
    two_tiers(site)
    assert results_on(site, "a", program, options="") == [[3, 6]]
    assert site.json("show", 3)["tags"] == {"after": "3"}


def test_a_loader_with_its_own_state_is_refused(site):
    program = f"""{PRETRAIN}{NO_HOOK}
    parse = example.parse_and_validate_args

    def parse_with_energons_option(add_policy):
        args = parse(add_policy)
        args.dataloader_save = "loaders"
        return args

    example.parse_and_validate_args = parse_with_energons_option
    example.main()
    """
    two_tiers(site)
    [outcome] = outcomes_on(site, "a", program, options="")
    assert isinstance(outcome.error, Unsupported) and "--dataloader-save" in str(outcome.error), outcome


def test_the_lines_of_the_manual_train(site):
    program = f"""{PRETRAIN}{NO_HOOK}
    def pretrain_as_in_the_manual(config, datasets, model_type, forward_step, callbacks):
        exec(code, dict(locals(), pretrain=import_module("megatron.training").pretrain))

    from importlib import import_module

    os.chdir(os.path.dirname(policy))
    example.pretrain = pretrain_as_in_the_manual
    example.main()
    """
    two_tiers(site)
    results_on(site, "a", program, options="", code=code_of("megatron#megatrons-loop"))
    assert site.steps("lustre") == [3, 6]


def test_the_example_runs_under_torchrun(site):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    script = [EXAMPLES / "megatron_pretrain.py", "--policy", two_tiers(site), "--train-iters", "4"]
    Launch(site, (torchrun + script, {})).finish()
    assert site.steps("lustre") == [3, 4]
