"""What is public in the commands' output: exit statuses, metrics and JSON keys, taken from real runs."""

import json
import os
import sys
from collections import defaultdict

from prometheus_client.parser import text_string_to_metric_families
from release.public_list import Entry

from support.commands import import_step, write_folder
from support.components import train
from support.forking import run_command
from support.ranks import node_policy, results_of
from tierctl.engine.storage.journal import Event, Journal
from tierctl.engine.storage.locate import open_run
from tierctl.tiers import layout

USERS_WORDS = {"host", "nvme", "lustre", "archive", "loss"}
"""The names of tiers and metrics, which are keys too."""

TRAINING = """
import os, torch, tierctl
with tierctl.Checkpointer(policy) as ckpt:
    state = {"model": torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))}
    ckpt.restore(state)
    for step in steps:
        ckpt.save(step, state, metrics={"loss": 1 / step}).wait()
    if crash:
        torch.distributed.barrier()
        os._exit(0)
"""
FORGETFUL_TRAINING = """
import itertools, tierctl
with tierctl.Checkpointer("run.yaml") as ckpt:
    restored = ckpt.restore({"seed": 0})
    for step in itertools.count(restored.step + 1 if restored else 1):
        if ckpt.due(step):
            ckpt.save(step, {"seed": bool(restored)}).wait()
"""


def exit_statuses(site):
    site.policy(lustre={"faulty": True})
    import_step(site, 1)
    (site.folder / "bad.yaml").write_text("run: a\n")

    def status(*arguments, policy="run.yaml"):
        return Entry([str(run_command(["-c", policy, *arguments], site.folder).returncode)])

    found = {
        "done": status("ls"),
        "bad usage": status("ls", "--no-such-option"),
        "bad policy": status("ls", policy="bad.yaml"),
        "no such checkpoint": status("show", "7"),
    }
    with site.fault("lustre", "Frozen", on="read", name="*/weights"):
        found["try later"] = status("restore", "--to", "back")
    site.flip("lustre", 1, next(site.copies("lustre")[0].rglob("weights")))
    return found | {"failed": status("verify")}


def eventful_run(site, drives):
    """Two nodes, a crash, a failure, drills and a drive, so that little in a report is null or empty."""
    drives.mount(drives.disk("nvme0n1"))
    drives.log("smartctl", "nvme0n1")
    node_policy(
        site,
        {"every": "1m"},
        host={"capacity": "1GB"},
        nvme={"keep": {"last": 3}},
        lustre={"keep": {"last": 2}, "rto": "1h"},
        archive={"promote": "nightly"},
    )
    results_of(site, "ab", TRAINING, steps=[1], crash=True)
    site.wait_for_processes()
    results_of(site, "ab", TRAINING, steps=[2, 3], crash=False)
    site.wait_for_processes()
    journal = Journal(open_run(site.policy_file))
    journal.record(Event(action="copy", tier="lustre", error="it broke"))
    journal.record(Event(action="drill", tier="lustre", seconds=1))
    journal.record(Event(action="drill", seconds=1))
    journal.flush(60)


def _policy_with_components(site, run="components"):
    return site.policy(
        {"incremental": True}, run, lustre={"keep": {"last": 1}}, archive={"keep_weights": {"last": 2}}
    )


def _on_a_node():
    return os.environ | {"TIERCTL_NODE": "a"}


def metrics(site):
    texts, labels = [site.cli("status", "--prometheus", "--until", "90d", env=_on_a_node()).stdout], {}
    first_policy = site.policy_file.read_text()
    train(_policy_with_components(site, "metrics"), [1, 2])
    texts.append(site.cli("status", "--prometheus").stdout)
    site.policy_file.write_text(first_policy)
    for family in (family for text in texts for family in text_string_to_metric_families(text)):
        for sample in family.samples:
            labels.setdefault(sample.name, {family.type: None}).update(sample.labels)
    return {name: Entry([*traits]) for name, traits in labels.items()}


def json_keys(site):
    keys = defaultdict(dict)

    def ask(line, *more, name=None, status=0):
        arguments = [*line.split(), "--json", *more]
        done = run_command(["-c", "run.yaml", *arguments], site.folder, _on_a_node())
        assert done.returncode == status, done.stderr
        for path, key in _keys(json.loads(done.stdout), ""):
            keys[f"{name or arguments[0]} {path or '.'}"][key] = None

    for line in (
        "check", "ls", "show", "status", "log", "report", "drill", "bench --size 1MB",
        "size --bytes 1GB", "simulate --bytes 1GB --days 2h --mtbf 1h", "restore --to back",
        "export --key model --to model", "pin 2 v1", "unpin v1", "annotate 2 loss=1", "verify",
        "archive --task 0/2", "archive", "rollback 2", "rm 1", "clean",
    ):  # fmt: skip
        ask(line)
    site.policy(run="imported", nvme={}, lustre={"keep": {"last": 1}})
    for step in (1, 2, 2):
        folder = site.folder / f"checkpoint-{step}"
        ask(f"import {(folder if folder.exists() else write_folder(folder)).name} --settle 0")
    for line in ("ls", "prune", "promote 2 --to nvme", "clean"):
        ask(line)
    train(_policy_with_components(site), [1, 2])
    for line in ("ls", "show 1", "status", "log", "verify"):
        ask(line)
    site.policy(run="imported", nvme={}, lustre={"keep": {"last": 1}})
    ask(
        "drill --every 1 --compare 1 --from lustre",
        "--",
        sys.executable,
        "-c",
        FORGETFUL_TRAINING,
        name="drill --",
        status=1,
    )
    return {name: Entry([*keys[name]]) for name in sorted(keys)}


def _keys(value, path):
    if isinstance(value, list):
        for item in value:
            yield from _keys(item, f"{path or '.'}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            key = "*" if key in USERS_WORDS or layout.is_component_id(key) else key
            yield path, key
            yield from _keys(item, f"{path}.{key}")
