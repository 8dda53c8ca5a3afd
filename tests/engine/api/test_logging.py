"""Rank 0 logs one line at INFO for each commit and each restore."""

import logging
import re
import signal
import subprocess
import threading

import pytest

import tierctl
from support.commands import save_steps, write_folder
from support.ranks import node_policy, results_of
from support.training import filled

MB = 250_000


def simplified(messages):
    """The lines on commits and restores, with sizes in whole MB and "T" for the time."""
    lines = (message for message in messages if message.startswith(("committed", "restored")))
    return [re.sub(r"(\.\d+)? MB in [\d.e-]+ s\b", " MB in T", line) for line in lines]


@pytest.fixture
def logged(caplog):
    caplog.set_level(logging.INFO, "tierctl")
    return lambda: simplified(r.getMessage() for r in caplog.records if r.levelno == logging.INFO)


def test_each_commit_and_restore_has_one_line_with_step_tier_size_and_time(site, logged):
    policy = site.policy(host={}, nvme={})
    state = filled(5, MB) | {"extra": filled(5, 2 * MB)}
    with tierctl.Checkpointer(policy) as ckpt:
        assert ckpt.restore(state) is None
        ckpt.save(5, state)
        ckpt.restore(state)
        with ckpt.save_dir(6, size="4MB") as path:
            write_folder(path, weights=bytes(4_000_000))
    with tierctl.Checkpointer(policy) as ckpt, ckpt.restore_dir():
        pass
    tierctl.load(policy, 5, keys="weights")
    assert logged() == [
        'committed step 5 to tier "host": 3 MB in T',
        'restored step 5 from tier "host": read 3 MB in T',
        'committed step 6 to tier "host": 4 MB in T',
        'restored step 6 from tier "nvme": read 4 MB in T',
        'restored step 5 from tier "nvme": read 1 MB in T',
    ]


def test_a_start_from_another_run_names_that_run(site, logged):
    source = tierctl.load_policy(site.policy(run="base", lustre={}))
    save_steps(site, [900], size=MB)
    with tierctl.Checkpointer(site.policy(run="tuned", lustre={})) as ckpt:
        ckpt.restore(filled(0, MB), source=source)
    assert logged()[1:] == ['restored step 900 from tier "lustre": read 1 MB in T (from the run "base")']


def test_only_what_has_succeeded_gets_a_line_and_a_fallback_leaves_a_trace_at_debug(site, logged, caplog):
    policy = site.policy(nvme={"faulty": True}, lustre={})
    with site.fault("nvme", "Full", "write", "*/step-*/*"), tierctl.Checkpointer(policy) as ckpt:
        ckpt.save(1, filled(1, MB)).wait("lustre")
        ckpt.save(2, filled(2, MB)).wait("lustre")
        site.flip("lustre", 2)
        with pytest.raises(tierctl.Corrupt):
            tierctl.load(policy, 2)
        caplog.set_level(logging.DEBUG, "tierctl")
        tierctl.load(policy)
    assert logged() == [
        'committed step 1 to tier "lustre": 1 MB in T',
        'committed step 2 to tier "lustre": 1 MB in T',
        'restored step 1 from tier "lustre": read 1 MB in T',
    ]
    assert "a restore could not read step-00000002-" in caplog.text


@pytest.mark.parametrize("first", ["host", "nvme"])
def test_save_returns_while_the_log_is_blocked(site, logged, first):
    has_returned, waits = threading.Event(), []

    def block(record):
        if record.getMessage().startswith("committed"):
            waits.append(has_returned.wait(30))
        return True

    logging.getLogger("tierctl").addFilter(block)
    try:
        with tierctl.Checkpointer(site.policy(**{first: {}})) as ckpt:
            ckpt.save(1, filled(1))
            has_returned.set()
    finally:
        logging.getLogger("tierctl").removeFilter(block)
    assert waits == [True]


def test_without_logging_configured_a_healthy_run_prints_nothing(site):
    site.policy(host={}, nvme={"keep": {"last": 1}})
    save_steps(site, [1])
    program = """
        import sys, tierctl
        from support.training import filled
        with tierctl.Checkpointer(sys.argv[1]) as ckpt:
            ckpt.restore(filled(0))
            ckpt.save(2, filled(2))
        print(tierctl.load(sys.argv[1])["step"])
    """
    assert site.run(program, forked=True, stderr=subprocess.STDOUT) == "2\n"


@pytest.mark.slow
def test_only_rank_0_logs_and_its_sizes_count_all_ranks(site):
    node_policy(site, nvme={}, lustre={"promote": "manual"})
    program = """
        import logging, logging.handlers
        logger, handler = logging.getLogger("tierctl"), logging.handlers.BufferingHandler(1000)
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
        state = {"weights": torch.full((250_000,), float(rank))}
        with tierctl.Checkpointer(policy) as ckpt:
            ckpt.save(1, state)
            ckpt.restore(state)
            with ckpt.save_dir(2) as path:
                (path / f"rank-{rank}").write_bytes(bytes(1_000_000))
            with ckpt.restore_dir():
                pass
        tierctl.load(other)
        result = [record.getMessage() for record in handler.buffer]
    """
    other = {"run": "other", "tiers": [{"name": "disk", "driver": "shared", "path": site.root("archive")}]}
    with tierctl.Checkpointer(other) as ckpt:
        ckpt.save(7, filled(7, MB))
    first, *others = map(simplified, results_of(site, "aab", program, other=other))
    assert others == [[], []]
    assert first == [
        'committed step 1 to tier "nvme": 3 MB in T',
        'restored step 1 from tier "nvme": read 3 MB in T',
        'committed step 2 to tier "nvme": 3 MB in T',
        'restored step 2 from tier "nvme": read 3 MB in T',
        'restored step 7 from tier "disk": read 1 MB in T',
    ]


def test_a_preemption_is_logged_once(site, caplog):
    caplog.set_level(logging.INFO, "tierctl")
    with tierctl.Checkpointer(site.policy(save={"on_signal": "SIGUSR1"}, lustre={})) as ckpt:
        signal.raise_signal(signal.SIGUSR1)
        assert ckpt.due(7) and ckpt.due(7)
        ckpt.save(7, filled(7))
    assert caplog.text.count("preempted at step 7, with ") == 1
