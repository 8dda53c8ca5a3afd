"""A signal to the whole process group, as torchrun sends it, spares the DataLoader's workers."""

import os
import signal
import sys

import psutil
import pytest
import torch

import tierctl
from support.ranks import Job, node_policy, results_of
from support.torchrun import Launch
from support.waiting import wait_for

pytestmark = pytest.mark.slow

ON_SIGNAL = {"every": "1h", "on_signal": "SIGTERM"}
LOADERS = """
    import gc, multiprocessing
    from torch.utils.data import DataLoader
    from torchdata.stateful_dataloader import StatefulDataLoader

    os.setsid()

    def loader(method, kind=DataLoader, **options):
        return kind(range(50), num_workers=1, multiprocessing_context=method, **options)
"""


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_workers_of_every_kind_outlive_the_signal_and_end_when_told(site):
    node_policy(site, ON_SIGNAL, host={}, lustre={})
    program = """
    from multiprocessing import forkserver
    forkserver._forkserver.__init__()  # One of this process's own, and so in its process group.
    forkserver.set_forkserver_preload(["torch"])

    def start():
        kinds = [loader(method) for method in ("fork", "spawn", "forkserver")]
        kinds += [loader("fork", persistent_workers=True), loader("fork", StatefulDataLoader)]
        return [iter(each) for each in kinds]

    early = start()
    gc.freeze()
    with tierctl.Checkpointer(policy) as ckpt:
        assert all([int(next(each)) for _ in range(4)] == [0, 1, 2, 3] for each in early)
        late = start()  # The spawned one is still importing torch when the signal comes.
        assert int(next(late[2])) == 0
        os.killpg(0, signal.SIGTERM)
        result = [[int(next(each)) for _ in range(20)][-1] for each in early + late]
        assert ckpt.due(1) and ckpt.stopping
        ckpt.save(1, {"loader": late[-1].state_dict()})
        workers = [each._workers[0] for each in early + late]
        assert all(worker.is_alive() for worker in workers)
        for each, worker in zip(early, workers):
            each._shutdown_workers()
        for worker in workers[5:]:
            torch.utils.data._utils.signal_handling._remove_worker_pids(id(each := late.pop(0)))
            each._worker_pids_set = False
            worker.terminate()  # As multiprocessing does at exit.
            worker.join()
        assert workers[5].exitcode == 0
    """
    assert results_of(site, "a", LOADERS + program) == [[23] * 5 + [19, 19, 20, 19, 19]]
    assert site.steps("lustre") == [1]
    site.wait_for_processes()


def test_a_worker_that_is_stuck_ends_with_a_killed_rank(site):
    node_policy(site, ON_SIGNAL, lustre={})
    program = """
    with tierctl.Checkpointer(policy):
        stuck = lambda _: ((folder / str(os.getpid())).touch(), time.sleep(1000))
        batches = iter(loader("fork", collate_fn=stuck))
        time.sleep(1000)
    """
    (folder := site.folder / "pids").mkdir()
    with Job(site, "a", LOADERS + program, folder=folder):
        [worker] = wait_for(lambda: [int(path.name) for path in folder.iterdir()])
    wait_for(lambda: has_ended(worker), "the worker to end")


def test_other_child_processes_still_end_on_sigterm(site):
    node_policy(site, ON_SIGNAL, lustre={})
    program = """
    context, result = multiprocessing.get_context("fork"), []
    with tierctl.Checkpointer(policy) as ckpt:
        batches = iter(loader("fork"))
        for _ in range(10):
            child = context.Process(target=time.sleep, args=(1000,))
            child.start()
            child.terminate()
            child.join(30)
            result.append(child.exitcode)
        with context.Pool(2) as pool:
            assert pool.map(abs, [-1, -2]) == [1, 2]
        assert len(list(batches)) == 50 and not ckpt.due(1)
    """
    assert results_of(site, "a", LOADERS + program) == [[-signal.SIGTERM] * 10]


def test_a_loop_that_never_looks_at_stopping_is_ended_after_its_save(site):
    node_policy(site, ON_SIGNAL, host={}, lustre={"every": "1000 steps"})
    program = """
        with pytest.raises(SystemExit) as ending, tierctl.Checkpointer(policy) as ckpt:
            for step in range(1, 100_000):
                dist.barrier()
                if step == 3 and rank == 0:
                    os.kill(os.getpid(), signal.SIGTERM)
                if ckpt.due(step):
                    ckpt.save(step, filled(step))
        result = ending.value.code, step
    """
    assert results_of(site, "ab", program) == [(128 + signal.SIGTERM, 5)] * 2
    assert site.steps("lustre") == [4]


@pytest.mark.parametrize("calls_due", [False, True])
def test_a_job_that_does_not_answer_can_be_ended_and_keeps_its_last_save(site, calls_due):
    """One that has called `due` may be in a long step, and is ended only by another signal."""
    node_policy(site, ON_SIGNAL | {"grace": "0.2s"}, host={}, lustre={"every": "1000 steps"})
    program = """
        with tierctl.Checkpointer(policy) as ckpt:
            assert not (calls_due and ckpt.due(1))
            for step in (1, 2):
                ckpt.save(step, filled(step)).wait()
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(1000)
    """
    with Job(site, "a", program, calls_due=calls_due) as job:
        wait_for(lambda: 2 in site.steps("lustre"), "the last save to reach the shared tier")
        [process] = job.processes
        wait_for(lambda: (calls_due and process.terminate()) or not process.is_alive())
        assert process.exitcode == -signal.SIGTERM


def test_under_torchrun_only_a_grace_that_reaches_its_limit_is_warned_of(site, monkeypatch, caplog):
    def warnings(**save):
        caplog.clear()
        tierctl.Checkpointer(site.policy(ON_SIGNAL | save, lustre={})).close()
        return [message for message in caplog.messages if "grace" in message]

    assert not warnings(grace="30s")
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "job")
    assert not warnings() and not warnings(grace="25s") and not warnings(grace="30s", on_signal=[])
    assert "--shutdown-timeout" in warnings(grace="30s")[0]
    if torch.__version__ >= "2.13":
        monkeypatch.setenv("PET_SHUTDOWN_TIMEOUT", "90")
        assert not warnings(grace="60s") and warnings(grace="90s")


def test_sigterm_to_torchrun_saves_a_job_with_workers(site):
    limit = ["--shutdown-timeout=90"] if torch.__version__ >= "2.13" else []
    site.policy(ON_SIGNAL | ({"grace": "60s"} if limit else {}), host={}, lustre={})
    (script := site.folder / "train.py").write_text(
        """if True:
        import sys, tierctl, torch
        batches = torch.utils.data.DataLoader(range(10**9), num_workers=2, persistent_workers=True)
        with tierctl.Checkpointer(sys.argv[1]) as ckpt:
            for step, _ in enumerate(batches, 1):
                print(f"step {step} ", flush=True)
                if ckpt.due(step):
                    ckpt.save(step, {"step": step})
                if ckpt.stopping:
                    break
        """
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    job = Launch(site, ([*torchrun, *limit, script, site.policy_file], {}))
    job.await_step(3)
    os.kill(job.processes[0].pid, signal.SIGTERM)
    last = int(job.finish(1)[-1].split()[1])
    assert site.steps("lustre") == [last]
    assert "DataLoader worker" not in job.errors and "grace" not in job.errors
