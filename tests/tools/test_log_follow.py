"""`tierctl log --follow`, as a script or a person runs it."""

import json
import os
import signal
import subprocess
from contextlib import contextmanager

import pytest

from support.commands import save_steps
from support.forking import Popen


@contextmanager
def following(site, *arguments, source=None, **environment):
    command = site.command("-c", source or site.policy_file, "log", "--follow", *arguments, policy=False)
    environment = {
        name: value for name, value in (os.environ | environment).items() if "UNBUFFERED" not in name
    }
    with Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def next_events(process, count):
    return [json.loads(process.stdout.readline()) for _ in range(count)]


@pytest.mark.slow
def test_it_waits_for_a_run_prints_what_log_prints_and_ends_at_ctrl_c(site):
    site.policy(nvme={}, lustre={})
    with following(site, "--json") as process:
        assert "no events yet" in process.stderr.readline()
        assert not site.root("lustre").exists()
        save_steps(site, [1])
        events = next_events(process, 2)
        save_steps(site, [2], resume=True)
        events += next_events(process, 3)
        site.cli("pin", 2, "v2")
        events += next_events(process, 1)
        process.send_signal(signal.SIGINT)
        rest, errors = process.communicate()
    assert (process.returncode, rest, errors.strip()) == (130, "", "")
    assert [event["action"] for event in events] == ["save", "copy", "restore", "save", "copy", "pin"]
    assert events == site.json("log")


def test_it_ends_when_its_pipe_closes_although_no_event_comes(site):
    site.policy(lustre={})
    save_steps(site, [1])
    with following(site) as process:
        assert f"saved {site.copies('lustre')[0].name} to lustre" in process.stdout.readline()
        process.stdout.close()
        assert (process.wait(60), process.stderr.read()) == (0, "")


def test_the_filters_apply_and_the_limit_only_to_what_is_stored(site):
    site.policy(nvme={}, lustre={})
    save_steps(site, [1, 2])
    site.cli("pin", 1, "v1")
    with (
        following(site, "--json", "--tier", "lustre", "-n", 1) as on_lustre,
        following(site, "--json", 4) as of_step,
        following(site, "--json", "v1", "-n", 1) as of_label,
    ):
        assert [(e["step"], e["tier"]) for e in next_events(on_lustre, 1)] == [(2, "lustre")]
        assert [event["action"] for event in next_events(of_label, 1)] == ["pin"]
        save_steps(site, [3, 4], resume=True)
        assert [(e["step"], e["tier"]) for e in next_events(on_lustre, 2)] == [(3, "lustre"), (4, "lustre")]
        assert [(e["step"], e["action"]) for e in next_events(of_step, 2)] == [(4, "save"), (4, "copy")]


@pytest.mark.slow
def test_another_machine_follows_a_url_that_holds_no_run_yet(site, s3):
    tier = s3.tier()
    site.policy(nvme={}, archive=tier)
    url = f"{tier['path']}/run"
    with following(site, "--json", source=url, AWS_ENDPOINT_URL=s3.endpoint, TIERCTL_NODE="login") as process:
        assert "no events yet" in process.stderr.readline()
        save_steps(site, [1])
        assert [(e["action"], e["tier"]) for e in next_events(process, 2)] == [
            ("save", "nvme"),
            ("copy", "archive"),
        ]


def test_what_could_never_print_an_event_is_an_error(site):
    site.policy(host={})
    assert "no journal to follow" in site.cli("log", "--follow", status=2).stderr
    site.policy(lustre={})
    site.cli("log", "--follow", "--tier", "lustr", status=2)
    site.cli("log", "--follow", "no-such-label", status=3)
