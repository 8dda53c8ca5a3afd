"""A job records how it ended: in a mark, and for a job script in a file."""

import json
import signal

import pytest

import tierctl


@pytest.fixture
def ending(site, monkeypatch):
    site.policy({"on_signal": "SIGTERM", "every": "1h"}, nvme={}, lustre={"faulty": True})
    monkeypatch.setenv("TIERCTL_OUTCOME_FILE", str(site.folder / "outcome"))

    def read():
        site.wait_for_processes()
        marks = [json.loads(path.read_text()) for path in site.root("lustre").glob("*/*/finish-*.json")]
        outcomes = [mark["outcome"] + " and drained" * mark.get("drained", False) for mark in marks]
        return sorted(outcomes), (site.folder / "outcome").read_text()

    return read


def test_a_job_that_closes_has_finished(site, ending):
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        ckpt.save(1, {"step": 1})
    assert ending() == (["finished", "finished and drained"], "finished 1\n")


@pytest.mark.parametrize(("saves", "outcome"), [(True, "preempted"), (False, "failed")])
def test_a_signalled_job_is_preempted_only_if_it_saved(site, ending, saves, outcome):
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        ckpt.save(1, {"step": 1})
        signal.raise_signal(signal.SIGTERM)
        assert ckpt.due(2) and ckpt.stopping
        if saves:
            ckpt.save(2, {"step": 2})
    assert ending() == ([outcome], f"{outcome} {1 + saves}\n")


def test_a_job_whose_loop_raises_has_failed(site, ending):
    with pytest.raises(KeyError), tierctl.Checkpointer(site.policy_file) as ckpt:
        ckpt.save(1, {"step": 1})
        raise KeyError
    assert ending() == (["failed"], "failed 1\n")


def test_a_job_whose_close_raises_has_failed(site, ending):
    with site.fault("lustre", "hang", "write", "*/part-*"):
        ckpt = tierctl.Checkpointer(site.policy_file)
        ckpt.save(1, {"step": 1}).wait("nvme")
        with pytest.raises(tierctl.Timeout):
            ckpt.close(0.2)
    assert ending() == (["failed", "finished"], "failed 1\n")
