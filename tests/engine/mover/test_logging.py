"""The mover's log records reach the trainer's logging."""

import logging
import re
import threading

import pytest

import tierctl
from support.ranks import node_policy, results_of
from support.training import filled
from support.waiting import wait_for

LAST = {"keep": {"last": 1}}
TRANSFER = re.compile(r'(copied|deleted|replicated) step (\d+) \w+ tier "(\w+)": [\d.]+ \w?B in \d')
"""Matches only a line that has the step, the tier, the size and the time."""


def transfers(lines):
    found = (TRANSFER.match(line) for line in lines)
    return sorted((match[1], int(match[2]), match[3]) for match in found if match)


def lines_at(caplog, level):
    return [record.getMessage() for record in caplog.records if record.levelno == level]


def test_each_copy_and_deletion_is_logged_once_at_info_up_to_the_close(site, caplog):
    caplog.set_level(logging.INFO, "tierctl")
    with tierctl.Checkpointer(site.policy(host={}, nvme=LAST)) as ckpt:
        ckpt.save(1, filled(1)).wait()
        ckpt.save(2, filled(2))
    assert transfers(lines_at(caplog, logging.INFO)) == [
        ("copied", 1, "nvme"),
        ("copied", 2, "nvme"),
        ("deleted", 1, "host"),
        ("deleted", 1, "nvme"),
        ("deleted", 2, "host"),
    ]


def test_debug_lines_follow_the_loggers_level_while_the_mover_runs(site, caplog):
    def retries():
        return [line for line in lines_at(caplog, logging.DEBUG) if "injected Denied" in line]

    caplog.set_level(logging.INFO, "tierctl")
    caplog.handler.setLevel(logging.DEBUG)
    policy = site.policy(host={}, nvme={"faulty": True})
    with tierctl.Checkpointer(policy) as ckpt, site.fault("nvme", "Denied", "write", "*/part-*"):
        ckpt.save(1, filled(1))
        wait_for(lambda: "injected Denied" in str(lines_at(caplog, logging.WARNING)), "the warning")
        assert not lines_at(caplog, logging.DEBUG)
        caplog.set_level(logging.DEBUG, "tierctl")
        wait_for(lambda: len(retries()) >= 2, "two retries, which have the same text")


@pytest.fixture
def handler(caplog):
    """A handler on the `tierctl` logger at INFO. The test supplies its `emit`."""
    caplog.set_level(logging.INFO, "tierctl")
    logging.getLogger("tierctl").addHandler(added := logging.Handler())
    yield added
    logging.getLogger("tierctl").removeHandler(added)


def test_a_handler_that_blocks_holds_up_no_save_and_gets_its_lines_later(site, handler):
    lines, unblocked = [], threading.Event()
    handler.emit = lambda record: unblocked.wait() and lines.append(record.getMessage())
    with tierctl.Checkpointer(site.policy(host={}, nvme={})) as ckpt:
        try:
            for step in (1, 2):
                ckpt.save(step, filled(step)).wait(timeout=30)
            assert site.steps("nvme") == [1, 2] and not lines
        finally:
            unblocked.set()
        expected = {("copied", 1, "nvme"), ("copied", 2, "nvme")}
        wait_for(lambda: expected <= set(transfers(lines)), "the mover's lines")
        wait_for(lambda: sum(line.startswith("committed") for line in lines) == 2, "the commits' lines")


def test_a_handler_that_raises_fails_no_save(site, handler):
    handler.emit = lambda record: 1 / 0
    with tierctl.Checkpointer(site.policy(host={}, nvme={})) as ckpt:
        for step in (1, 2):
            ckpt.save(step, filled(step)).wait(timeout=30)
    assert site.steps("nvme") == [1, 2]


def test_the_mover_prints_nothing_at_the_default_level(site, caplog, capfd):
    with tierctl.Checkpointer(site.policy(host={}, nvme={})) as ckpt:
        ckpt.save(1, filled(1))
    assert site.steps("nvme") == [1] and not caplog.records and capfd.readouterr() == ("", "")


def test_of_many_nodes_only_rank_0_logs_each_event(site):
    node_policy(site, host={}, nvme={"replicas": 2}, lustre={})
    program = """
        import logging

        result, handler = [], logging.Handler()
        handler.emit = lambda record: result.append(record.getMessage())
        logging.getLogger("tierctl").addHandler(handler)
        logging.getLogger("tierctl").setLevel(logging.INFO)
        with tierctl.Checkpointer(policy) as ckpt:
            ckpt.save(1, filled(rank))
    """
    first, *others = results_of(site, "aab", program)
    assert transfers(first) == [
        ("copied", 1, "lustre"),
        ("copied", 1, "nvme"),
        ("deleted", 1, "host"),
        ("replicated", 1, "nvme"),
    ]
    assert others == [[], []]
