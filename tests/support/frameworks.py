"""What the tests of every training framework need: ranks that have imported it, and a killed run."""

import os
import shutil
import signal
import textwrap

from support import forking
from support.ranks import Job, node_policy
from support.training import assert_same

SAVED_STEP, KILLED_STEP, LAST_STEP = 3, 4, 6

_AS_UNDER_TORCHRUN = """
os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
"""
_AFTER_STEP = f"""
def after_step(step):
    if step == {KILLED_STEP} and killed_once_sealed_in:
        from glob import glob

        wait_for(lambda: glob(killed_once_sealed_in + "/*/step-*/manifest.json"), "the shared copy", 300)
        dist.barrier()
        os.kill(os.getpid(), signal.SIGKILL)
"""


def preload(*modules, **environment):
    """Has the server from which ranks fork import these modules once, in this order. Call it in conftest.py.

    A suite's own modules have names like `frameworks.torchtitan.job`.
    """
    os.environ.update(environment, HF_HUB_OFFLINE="1", WANDB_MODE="disabled")
    os.environ[forking.FRAMEWORKS] = " ".join(modules)


def two_tiers(site, run="run", **save):
    """Writes a policy with memory on each node and a shared tier. `due` is true every SAVED_STEP steps."""
    return node_policy(site, {"every": f"{SAVED_STEP} steps", **save}, run=run, host={}, lustre={})


def outcomes_on(site, nodes, program, **variables):
    """Runs a `support.ranks.Job` with torchrun's variables, and returns each rank's Outcome."""
    with Job(site, nodes, _AS_UNDER_TORCHRUN + textwrap.dedent(program), **variables) as job:
        outcomes = job.outcomes(timeout=500)
    site.wait_for_processes()
    return outcomes


def results_on(site, nodes, program, **variables):
    """Like `outcomes_on`, but every rank must succeed. Returns each rank's `result`."""
    outcomes = outcomes_on(site, nodes, program, **variables)
    assert not any(outcome.error or outcome.status for outcome in outcomes), _described(outcomes)
    return [outcome.result for outcome in outcomes]


def assert_resumes_exactly(site, program, nodes="ab", save=None, **variables):
    """Kills a run, resumes it from memory and from the shared tier, and compares both with a whole run.

    The program initializes its weights from `seed`, restores from `policy`, and trains up to LAST_STEP. It
    saves when that is due, and then calls `after_step(step)`. Its `result` is a pair: the step and the tier
    that it restored, or None; and plain data and tensors that must end bit-equal. `save` adds to the policy.
    """
    program = _AFTER_STEP + textwrap.dedent(program)
    variables |= {"killed_once_sealed_in": None, "seed": 0}
    shared, backup = site.root("lustre"), site.folder / "lustre-after-the-kill"

    two_tiers(site, "uninterrupted", **save or {})
    expected = results_on(site, nodes, program, **variables)
    assert [restored for restored, _ in expected] == [None] * len(nodes)
    site.wipe("host", "lustre")

    two_tiers(site, **save or {})
    killed = outcomes_on(site, nodes, program, **variables | {"killed_once_sealed_in": str(shared)})
    assert any(outcome.status == -signal.SIGKILL for outcome in killed), _described(killed)
    shutil.copytree(shared, backup)

    for tier in ("host", "lustre"):
        if tier == "lustre":
            site.wipe("host", "lustre")
            backup.rename(shared)
        resumed = results_on(site, nodes, program, **variables | {"seed": 1})
        for rank, ((restored, final), (_, expected_final)) in enumerate(zip(resumed, expected, strict=True)):
            assert restored == (SAVED_STEP, tier), f"rank {rank} restored {restored}"
            assert_same(final, expected_final, f"rank {rank}, from {tier}: result")


def diverged_steps(site):
    return sorted(entry["step"] for entry in site.json("ls") if entry["diverged"])


def _described(outcomes):
    return "\n".join(f"rank {rank}: status {o.status} {o.traceback}" for rank, o in enumerate(outcomes))
