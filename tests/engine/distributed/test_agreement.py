"""`due` gives all ranks the same answers, and uses the store only for a save."""

import pytest

import tierctl
from support.ranks import node_policy, outcomes_of, results_of

BOTH = {"every": "1h", "on_signal": "SIGUSR1"}


def test_ordinary_steps_make_no_request_and_go_on_while_the_store_is_stopped(site):
    node_policy(site, BOTH, lustre={})
    program = """
        import psutil
        from tierctl.engine.distributed import store

        pids = [None] * size
        dist.all_gather_object(pids, os.getpid())
        with tierctl.Checkpointer(policy) as ckpt:
            requests, send = [], store._Connection._send
            store._Connection._send = lambda *call: requests.append(call[2]) or send(*call)
            began = time.monotonic()
            assert not any(ckpt.due(step) for step in range(20_000))
            result = len(requests), time.monotonic() - began
            dist.barrier()
            if rank == 0:
                os.kill(os.getpid(), signal.SIGSTOP)
            elif rank == 2:
                wait_for(lambda: psutil.Process(pids[0]).status() == psutil.STATUS_STOPPED)
            assert not any(ckpt.due(step) for step in range(20_000, 40_000))
            if rank == 2:
                os.kill(pids[0], signal.SIGCONT)
            dist.barrier()
    """
    first, second, alone = results_of(site, "aab", program)
    assert second[0] == 0
    assert all(requests <= 10 + 20 * seconds for requests, seconds in (first, alone))


@pytest.mark.slow
@pytest.mark.parametrize("slowest", [0, pytest.param(2, marks=pytest.mark.long)])
def test_ranks_that_drift_apart_save_at_the_same_calls_whatever_their_steps(site, slowest):
    """The loop has no collective. Its steps jump and go back, and one rank asks twice for each."""
    node_policy(site, {"every": "0.2s"}, lustre={})
    program = """
        import itertools
        result = []
        with tierctl.Checkpointer(policy) as ckpt:
            for call in itertools.count(1):
                time.sleep(0.01 if rank == slowest else 0.004)
                step = call * 7 % 23
                is_due = ckpt.due(step)
                assert rank != 1 or ckpt.due(step) == is_due
                if is_due:
                    result.append(ckpt.save(call, filled(1)).step)
                if len(result) == 3:
                    break
    """
    first, *others = results_of(site, "aab", program, slowest=slowest)
    assert others == [first, first] and site.steps("lustre") == first


def test_a_save_between_the_proposal_and_its_call_starts_a_new_interval(site):
    node_policy(site, {"every": "1h"}, lustre={})
    program = """
        with tierctl.Checkpointer(policy) as ckpt:
            schedule = ckpt._runtime.schedule
            if rank == 0:
                schedule._cadence.since_time -= 3600
            assert not ckpt.due(1)
            wait_for(lambda: ckpt._runtime.group.link.status.verdict)
            ckpt.save(1, filled(1))
            assert not any(ckpt.due(step) for step in range(2, 30))
    """
    results_of(site, "ab", program)


@pytest.mark.parametrize(("signalled", "ahead"), [(2, 0), (0, 1)])
def test_a_signal_stops_all_ranks_right_after_the_rank_that_is_furthest_ahead(site, signalled, ahead):
    node_policy(site, BOTH, lustre={})
    program = """
        with tierctl.Checkpointer(policy) as ckpt:
            last = 500 if rank == ahead else 3
            assert not any(ckpt.due(step) for step in range(1, last + 1))
            dist.barrier()
            if rank == signalled:
                signal.raise_signal(signal.SIGUSR1)
            else:
                wait_for(lambda: ckpt._runtime.group.link.status.verdict)
            result = next(step for step in range(last + 1, 1000) if ckpt.due(step))
            assert ckpt.stopping
            ckpt.save(result, filled(1))
    """
    assert results_of(site, "abb", program, signalled=signalled, ahead=ahead) == [501] * 3


def test_a_rank_that_has_closed_after_its_last_step_holds_up_no_slower_rank(site):
    node_policy(site, {"every": "0.01s"}, lustre={})
    program = """
        with tierctl.Checkpointer(policy) as ckpt:
            if rank == 0:
                wait_for(lambda: ckpt._runtime.group.link.status.abort)
            assert not any(ckpt.due(step) for step in range(100))
            if rank == 0:
                with pytest.raises(tierctl.RankFailed, match="rank 1 has closed"):
                    ckpt.due(100)
    """
    results_of(site, "ab", program)


@pytest.mark.slow
@pytest.mark.parametrize("culprit", [0, 1])
def test_due_names_a_dead_rank_once_a_save_is_due(site, culprit):
    node_policy(site, {"every": "0.5s", "timeout": "3s"}, lustre={})
    program = """
        import itertools
        dist.barrier()
        with tierctl.Checkpointer(policy) as ckpt:
            dist.barrier()
            if rank == culprit:
                os.kill(os.getpid(), signal.SIGKILL)
            for step in itertools.count():
                assert not ckpt.due(step)
                time.sleep(0.01)
    """
    error = outcomes_of(site, "ab", program, culprit=culprit)[1 - culprit].error
    assert isinstance(error, tierctl.RankFailed) and f"rank {culprit}" in str(error)


@pytest.mark.parametrize("culprit", [0, 1])
def test_a_signalled_rank_does_not_wait_for_the_heartbeat_of_a_dead_rank_on_its_node(site, culprit):
    """torchrun signals the other ranks when one has died, and restarts nothing until they have exited."""
    node_policy(site, BOTH, lustre={})
    program = """
        from tierctl.tiers.format.leases import is_running, this_process

        processes = [None] * size
        with tierctl.Checkpointer(policy) as ckpt:
            dist.all_gather_object(processes, this_process())
            dist.barrier()
            if rank == culprit:
                os.kill(os.getpid(), signal.SIGKILL)
            wait_for(lambda: not is_running(processes[culprit]))
            signal.raise_signal(signal.SIGUSR1)
            ckpt.due(1)
    """
    error = outcomes_of(site, "aa", program, culprit=culprit)[1 - culprit].error
    assert isinstance(error, tierctl.RankFailed)
    assert str(error) == f"rank {culprit} died before or during its call of due"


def test_a_save_is_put_off_by_many_short_steps_but_not_by_as_many_long_ones(site):
    node_policy(site, {"every": "1h"}, lustre={})
    program = """
        with tierctl.Checkpointer(policy) as ckpt:
            schedule, link = ckpt._runtime.schedule, ckpt._runtime.group.link
            assert not any(ckpt.due(step) for step in range(1, 20_000))
            dist.barrier()
            schedule._cadence.since_time -= 3600
            assert not ckpt.due(20_000)
            wait_for(lambda: link.status.verdict)
            assert link.status.verdict[1] > 20_100
            if rank == 0:
                wait_for(lambda: time.monotonic() > schedule._propose_at)
            dist.barrier()
            assert not ckpt.due(20_001)
            dist.barrier()
            wait_for(lambda: link.status.verdict[0] == 2)
            assert ckpt.due(20_002)
    """
    results_of(site, "ab", program)
