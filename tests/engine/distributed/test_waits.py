"""Waits for other ranks end at their timeout, and below that of the process group."""

from support.ranks import node_policy, outcomes_of, results_of

STOP = """
    import psutil

    def stop_rank_0():
        pids = [None] * size
        dist.all_gather_object(pids, os.getpid())
        if rank == 0:
            os.kill(os.getpid(), signal.SIGSTOP)
        else:
            wait_for(lambda: psutil.Process(pids[0]).status() == psutil.STATUS_STOPPED)
        return lambda: os.kill(pids[0], signal.SIGCONT)
"""
SHORT_GROUP = """
    from datetime import timedelta

    def open_with_group_timeout(seconds):
        options = dist.group.WORLD._get_backend(torch.device("cpu")).options
        usual, options._timeout = options._timeout, timedelta(seconds=seconds)
        try:
            return tierctl.Checkpointer(policy)
        finally:
            options._timeout = usual
"""


def test_waits_end_at_their_timeout_while_rank_0_is_stopped(site):
    """Rank 0 goes on only after they have. All ranks then get the same result, and can still save."""
    node_policy(site, host={}, lustre={})
    program = """
    with tierctl.Checkpointer(policy) as ckpt:
        handle = ckpt.save(1, filled(1))
        ckpt.wait()
        resume = stop_rank_0()
        if rank:
            with pytest.raises(tierctl.Timeout, match="step 1"):
                handle.wait(timeout=0.1)
        with pytest.raises(tierctl.Timeout):
            ckpt.wait(timeout=0.1 if rank else 60)
        resume()
        ckpt.save(2, filled(2))
        ckpt.wait(timeout=60)
    """
    results_of(site, "ab", STOP + program)
    assert site.steps("lustre") == [1, 2]


def test_a_store_that_is_silent_is_waited_for_only_once(site):
    """As when the link to rank 0's host is cut."""
    node_policy(site, lustre={})
    program = """
    from tierctl.engine.distributed.store import Store

    store = Store(dist.distributed_c10d._get_default_store(), "test/", 1)
    resume = stop_rank_0()
    if rank:
        for _ in range(1000):
            with pytest.raises(tierctl.RankFailed, match="has not answered for 1 s"):
                store.namespace("inner").has("key")
        resume()

    def answers():
        try:
            return not store.has("key")
        except tierctl.RankFailed:
            return False

    wait_for(answers)
    dist.barrier()
    """
    results_of(site, "ab", STOP + program)


def test_a_rank_that_dies_is_noticed_while_rank_0_waits_for_its_mover(site):
    node_policy(site, {"timeout": "3s"}, host={}, lustre={"faulty": True, "timeout": "1h"})
    program = """
        with tierctl.Checkpointer(policy) as ckpt:
            ckpt.save(1, filled(1)).wait("host")
            dist.barrier()
            if rank:
                os.kill(os.getpid(), signal.SIGKILL)
            try:
                ckpt.wait(timeout=1000)
            finally:
                fault.clear()
    """
    fault = site.fault("lustre", "hang", "write", "*/part-*")
    first, _ = outcomes_of(site, "ab", program, fault=fault)
    assert "rank 1 died or froze" in str(first.error)


def test_a_wait_for_memory_ends_before_the_others_collective_would(site):
    node_policy(site, host={"capacity": "1.5MB"}, nvme={"faulty": True})
    program = """
    ckpt = open_with_group_timeout(2)
    state = {"own": torch.full((1_000_000 if rank else 10,), rank, dtype=torch.uint8)}
    ckpt.save(1, state).wait("host")
    try:
        ckpt.save(2, state)
    finally:
        if rank:
            fault.clear()
    """
    fault = site.fault("nvme", "hang", "write", "*/part-*", node="b")
    _, waiting = outcomes_of(site, "ab", SHORT_GROUP + program, fault=fault)
    assert "process group's timeout of 2 s" in str(waiting.error) and '"nvme"' in str(waiting.error)
    assert any("step 2 to get memory" in text and '"nvme"' in text for text in waiting.warnings)


def test_a_wait_for_a_rank_that_does_not_save_ends_before_its_collective_would(site):
    node_policy(site, host={}, lustre={})
    program = """
    ckpt = open_with_group_timeout(2)
    if rank == 0:
        ckpt.save(1, filled(1))
        with pytest.raises(tierctl.RankFailed, match="rank 1 .* process group's timeout of 2 s"):
            ckpt.save(2, filled(2))
    dist.barrier()
    """
    first, _ = outcomes_of(site, "ab", SHORT_GROUP + program)
    assert not first.error, first.traceback
    assert any("training has waited" in text and "rank 1" in text for text in first.warnings)


def test_a_rank_that_is_late_for_a_save_in_the_background_is_waited_for(site):
    """No collective waits meanwhile, so the process group's timeout does not count."""
    node_policy(site, {"timeout": "6s"}, host={}, lustre={})
    program = """
    with open_with_group_timeout(0.2) as ckpt:
        if rank == 0:
            handle = ckpt.save(1, filled(1))
            with pytest.raises(tierctl.Timeout):
                handle.wait(timeout=1)
        dist.barrier()
        if rank:
            ckpt.save(1, filled(1))
        ckpt.wait(timeout=60)
    """
    assert not any(
        o.error or "waited" in str(o.warnings) for o in outcomes_of(site, "ab", SHORT_GROUP + program)
    )
    assert site.steps("lustre") == [1]


def test_values_above_the_stores_limit_get_through(site):
    node_policy(site, lustre={})
    program = """
        import random
        from tierctl.engine.state.shards.process_group import open_ranks

        large = lambda seed: random.Random(seed).randbytes(7 << 20).hex()
        ranks = open_ranks(60)
        ranks.discover_nodes()
        assert ranks.collective("test", lambda: large(rank), lambda all: all[1]) == large(1)
        for _ in range(2):
            ranks.collective("test")
        assert rank or not ranks.store.has_large_values
        ranks.leave("is done")
    """
    results_of(site, "ab", program)
