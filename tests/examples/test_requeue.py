"""No Slurm runs here: srun and scontrol are mocks, and the tests send the signals that Slurm would."""

import signal

import psutil
import pytest

from support.s3 import free_port
from support.torchrun import EXAMPLES, TRAINER, Launch, without_torchrun
from support.waiting import wait_for

SCRIPT = EXAMPLES / "requeue.sbatch"
SRUN = """#!/bin/bash
# One task on each node; the status is the highest of theirs.
for node in a b; do
    TIERCTL_NODE=$node CKPT_LOCAL=$CKPT_LOCAL/$node CKPT_MEMORY=$CKPT_MEMORY/$node "$@" &
    tasks+=($!)
done
for task in "${tasks[@]}"; do
    wait "$task" || highest=$(($? > highest ? $? : highest))
done
exit "${highest:-0}"
"""
SCONTROL = """#!/bin/bash
if [[ $* == "show hostnames nodes[1-2]" ]]; then printf '127.0.0.1\\nsecond\\n'; else echo "scontrol $*"; fi
"""
TORCHRUN = """#!/usr/bin/env python
import os, signal, sys, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
if sys.argv[-1].isdigit():
    sys.exit(int(sys.argv[-1]))
os.write(1, f"step {sys.argv[-1]} begun\\n".encode())
signal.sigwait([signal.SIGTERM])
time.sleep(0.2)  # Saving takes a while.
os.write(1, b"saved\\n")
if os.environ["TIERCTL_NODE"] == "b" and sys.argv[-1] != "killed":  # Rank 0 may be on any node.
    with open(os.environ["TIERCTL_OUTCOME_FILE"], "w") as file:
        print("failed" if sys.argv[-1] == "failed" else "preempted", 7, file=file)
sys.exit(1)
"""
REQUEUED = "scontrol requeue 42"


def submit(site, *arguments, **programs):
    (site.folder / "bin").mkdir(exist_ok=True)
    for name, text in {"srun": SRUN, "scontrol": SCONTROL, **programs}.items():
        (site.folder / "bin" / name).write_text(text)
        (site.folder / "bin" / name).chmod(0o755)
    environment = {
        "SLURM_JOB_ID": "42",
        "SLURM_JOB_NODELIST": "nodes[1-2]",
        "SLURM_JOB_NUM_NODES": "2",
        "RANKS_PER_NODE": "1",
        "RENDEZVOUS_PORT": str(free_port()),
        "CKPT_MEMORY": str(site.root("host")),
        "CKPT_LOCAL": str(site.folder / "nvme"),
        "CKPT_SHARED": str(site.root("shared")),
    }
    return Launch(site, (["bash", SCRIPT, *arguments], environment))


def signal_tasks(job, *, and_children=False):
    [srun] = psutil.Process(job.processes[0].pid).children()
    for process in srun.children(recursive=and_children):
        process.terminate()


@pytest.mark.parametrize("status", [0, 1])
def test_a_job_that_ends_or_fails_by_itself_is_not_requeued(site, status):
    assert submit(site, str(status), torchrun=TORCHRUN).finish(status) == []


@pytest.mark.parametrize("cancelled", [False, True])
def test_a_signalled_job_saves_and_is_requeued_unless_it_was_cancelled(site, cancelled):
    argument = "a 'b' $(c)"
    job = submit(site, argument, torchrun=TORCHRUN)
    wait_for(lambda: job.lines == [f"step {argument} begun"] * 2, "both tasks to begin")
    if cancelled:
        job.processes[0].terminate()
    signal_tasks(job)
    lines = job.finish(128 + signal.SIGTERM if cancelled else 0)
    assert lines[2:] == ["saved", "saved", *([] if cancelled else [REQUEUED])]
    assert job.errors == "step 7 is saved\n"


@pytest.mark.parametrize("ending", ["failed", "killed"])
def test_a_signalled_job_that_did_not_save_says_so(site, ending):
    job = submit(site, ending, torchrun=TORCHRUN)
    wait_for(lambda: len(job.lines) == 2, "both tasks to begin")
    signal_tasks(job)
    assert job.finish(75)[-1] == REQUEUED
    assert job.errors.startswith("no save was confirmed")


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_example_resumes_from_the_step_at_which_it_was_preempted(site):
    """Slurm signals each task, or with SignalChildrenProcesses all that the task has started as well."""
    options = "--steps=99", "--width=16"
    control = without_torchrun(site, "ab", TRAINER, site.policy(run="control", lustre={}), *options)
    assert len(control) == 100

    arguments = TRAINER, EXAMPLES / "fsdp2_torchrun.yaml", *options
    step, resumed, stops = 0, [], []
    for and_children in (False, True):
        job = submit(site, *arguments)
        job.await_step(step + 3)
        signal_tasks(job, and_children=and_children)
        lines = job.finish()
        start, step = step, step + sum(line.startswith("step ") for line in lines)
        assert lines == [*resumed, *control[start:step], f"stopped after step {step}", REQUEUED]
        assert f"step {step} is saved" in job.errors
        stops.append(step)
        assert site.steps("shared") == stops
        site.wipe("host", "nvme")
        resumed = [f"resumed step {step} from shared"]
    assert submit(site, *arguments).finish() == [*resumed, *control[step:]]
