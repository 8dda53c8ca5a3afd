"""The FSDP2 example under the real torchrun, with two agents as two nodes of two ranks each."""

import pytest

from support.ranks import node_policy, wipe_node
from support.s3 import free_port
from support.torchrun import TRAINER, Launch, crash_without_torchrun, listening_addresses, without_torchrun
from support.waiting import wait_for

STEPS = 70
LAST = {"keep": {"last": 1}}


def script(site):
    return TRAINER, site.policy_file, f"--steps={STEPS}", "--width=16"


def start(site, restarts=0):
    command = [
        *("torchrun", "--nnodes=2", "--nproc-per-node=2", f"--max-restarts={restarts}"),
        *("--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"),
        *script(site),
    ]
    advised = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"} if restarts else {}
    return Launch(site, *((command, advised | {"TIERCTL_NODE": node}) for node in "ab"))


def kill_a_rank(job, site, rank):
    agents = {process.pid for process in job.processes}
    [victim] = [p for p in site.processes() if p.ppid() in agents and p.environ().get("RANK") == str(rank)]
    victim.kill()


def resumption(lines, control):
    """The step and tier of the job's one restore, after which it must have printed what the control did."""
    [at] = [index for index, line in enumerate(lines) if line.startswith("resumed ")]
    _, _, step, _, tier = lines[at].split()
    assert len(after := lines[at + 1 :]) >= 5 and after == control[int(step) :][: len(after)]
    return int(step), tier


@pytest.fixture
def control(site):
    node_policy(site, run="control", nvme={})
    lines = without_torchrun(site, "aabb", *script(site))
    assert len({line.split()[-1] for line in lines}) == STEPS + 1 and lines[-1].startswith("weights ")
    site.wipe("nvme")
    return lines


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_torchrun_restarts_after_a_rank_is_killed(site, control):
    node_policy(site, {"every": "5 steps", "on_signal": "SIGTERM"}, host={}, nvme=LAST, lustre=LAST)
    job = start(site, restarts=2)
    job.await_step(12)
    assert listening_addresses(site) == {"127.0.0.1"}
    kill_a_rank(job, site, 3)
    lines = job.finish()
    step, _ = resumption(lines, control)
    assert step >= 5 and lines[-1] == control[-1]


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.timeout(900)
def test_a_job_resumes_without_one_nodes_tiers_and_then_from_the_archive_alone(site, s3, control):
    tiers = {"host": {}, "nvme": LAST | {"replicas": 2}, "lustre": LAST, "archive": s3.tier(**LAST)}
    node_policy(site, {"every": "5 steps"}, **tiers)

    # A save waits for the one before, so within 12 steps one is sealed; the movers carry it on.
    crash_without_torchrun(site, "aabb", *script(site), at_step=12)
    wipe_node(site, "a")
    job = start(site)
    wait_for(lambda: job.lines[1:], "the job to resume", timeout=300)
    job.await_step(int(job.lines[0].split()[2]) + 12)
    kill_a_rank(job, site, 1)
    first, tier = resumption(job.finish(status=1), control)
    assert first >= 5 and tier != "archive"

    site.wipe("host", "nvme", "lustre")
    lines = start(site).finish()
    second, tier = resumption(lines, control)
    assert second > first and tier == "archive" and lines[-1] == control[-1]
