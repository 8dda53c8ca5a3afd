"""The soak. Its seed chooses the faults, but cannot fix what the processes are doing when they strike."""

import json
import os
import re
from itertools import product
from random import Random

import pytest

import tierctl
from soak.census import recoverable
from soak.cluster import LAST, MILESTONE, NODES, RANKS, Cluster, Gate
from soak.conductor import STEPS_PER_ROUND, Conductor
from soak.trainer import PIN_EVERY, digest_of, score_of
from support.ranks import Job

FAULTS = int(os.environ.get("TIERCTL_SOAK_FAULTS", 18))
SEED = int(os.environ.get("TIERCTL_SOAK_SEED", 1))

_A_BUG = re.compile(r"Traceback|\b(Assertion|Attribute|Index|Key|Type|Value|Name|Recursion)Error\b")
_BELONGS = re.compile(r"policy\.yaml|(marks|journal)/[^./][^/]*\.json|leases/.+_hold_.+")


@pytest.mark.soak
@pytest.mark.timeout(600 + 30 * FAULTS)
def test_training_outlives_random_faults_and_nothing_is_lost_or_left(site, s3):
    print(f"{FAULTS} faults from seed {SEED}")
    steps = STEPS_PER_ROUND * (FAULTS + 2)
    with Gate(s3.endpoint) as gate:
        cluster = Cluster(site, s3, gate, steps)
        conductor = Conductor(cluster, Random(SEED))
        try:
            conductor.warm_up()
            for _ in range(FAULTS):
                conductor.play_round()
            conductor.finish()
        finally:
            gate.is_open.set()
            cluster.end_job()
        unseen = len(conductor.auditor.unseen)
        tidy_up(conductor)

        controls = control_of(site, steps, {copy.step for copy in conductor.auditor.copies})
        assert_training_was_exact(cluster, controls)
        assert_the_policy_is_met(conductor, controls[0][1])
        assert_nothing_is_left(conductor)
        assert_every_failure_was_explained(cluster)
    print(
        f"faults: {dict(conductor.struck)}\n{steps} steps in {cluster.jobs} jobs, restored from "
        f"{dict(conductor.restored_from)}, beside {len(cluster.finished_commands)} commands\n"
        f"kept for good: {len(conductor.auditor.kept)}; destroyed by a fault: {conductor.auditor.destroyed}; "
        f"kept as unseen: {unseen}; preemptions checked: {conductor.preemptions_checked}"
    )


def tidy_up(conductor):
    """What the runbook says to do after a bad night."""
    cluster, site = conductor.cluster, conductor.cluster.site

    def run(*arguments, nodes=("login",)):
        for node in nodes:
            cluster.finished_commands.append(done := cluster.command(*arguments, node=node).result())
            conductor.look()
        return done

    def succeed(*arguments, node):
        done = run(*arguments, nodes=[node])
        assert done.returncode == 0, done
        return done.stdout

    shared = site.root("lustre")  # Files without a manifest or a lease are given an hour there.
    unsealed = [*shared.rglob("part-*"), *shared.rglob("notes/*")]
    for file in [*site.folder.rglob("*.tmp"), *site.memory.rglob("*.tmp"), *unsealed]:
        os.utime(file, (1, 1))
    run("verify", "--repair", nodes=[*NODES, "login"])
    conductor.auditor.unseen = {}  # From here on, somebody decides that they may go.
    for node in [*NODES, "login"]:
        for row in json.loads(run("ls", "--json", nodes=[node]).stdout):
            if any("not seen" in why for reasons in row["stays"].values() for why in reasons):
                run("status", nodes=[node])
                assert cluster.finished_commands[-1].returncode == 1, f"status does not report {row['id']}"
                for label in row["pins"]:
                    run("unpin", label, "--only", row["id"], nodes=[node])
                succeed("rm", row["id"], "--yes", node=node)
    good = recoverable(conductor.auditor.copies)
    for step in set(range(PIN_EVERY, cluster.steps, PIN_EVERY)) - set(good.values()):
        run("unpin", f"v{step}")
    for copy in [copy for copy in conductor.auditor.copies if copy.id not in good]:
        nodes = [copy.place.node or "login"]  # The pin may have got no further than that node.
        if is_pinned := copy.step % PIN_EVERY == 0:
            run("unpin", f"v{copy.step}", "--only", copy.id, nodes=nodes)
        if is_pinned or copy.is_damaged:
            run("rm", copy.id, "--yes", nodes=nodes)
    succeed("archive", node="login")
    for node in NODES:
        kept = json.loads(succeed("prune", "--json", node=node))["kept"]
        held = {copy["checkpoint"] for copy in kept if any("held for" in why for why in copy["reasons"])}
        for id in held - good.keys() - conductor.auditor.broken:  # Shares that wait for parts that are gone.
            print(f"{id} on {node} is held in vain")
            succeed("rm", id, "--yes", node=node)
    for command, node in product(("clean", "verify"), NODES):
        succeed(command, node=node)


def control_of(site, steps, saved):
    program = "from soak.trainer import control; result = control(steps, saved)"
    with Job(site, RANKS, program, steps=steps, saved=saved) as job:
        return [outcome.result for outcome in job.outcomes(timeout=120 + steps)]


def assert_training_was_exact(cluster, controls):
    for rank, (losses, digests) in enumerate(controls):
        events = [event for job in range(cluster.jobs) for event in cluster.events(job + 1, rank)]
        trained = {(event["step"], event["loss"]) for event in events if event.get("loss")}
        assert trained <= set(losses.items())
        assert events[-1] == {"digest": digests[cluster.steps]}


def assert_the_policy_is_met(conductor, digests):
    cluster, copies = conductor.cluster, conductor.auditor.copies
    lustre, archive = ({c.step for c in copies if c.place.tier == tier} for tier in ("lustre", "archive"))
    kept = conductor.auditor.kept
    assert {step for step in kept if step % PIN_EVERY == 0} | {cluster.steps} <= archive
    assert {step for step in kept if step % PIN_EVERY} | {cluster.steps} <= lustre
    assert not [copy.id for copy in copies if copy.is_diverged]
    assert len(lustre - {min(lustre, key=score_of)}) <= LAST + 1 + cluster.steps // MILESTONE
    assert len({step for step in archive if step % PIN_EVERY}) <= LAST
    for id, step in recoverable(copies).items():
        saved = tierctl.load(
            cluster.site.policy_file, id, ["model", "optim", "sched", "seen", "buffer"], rank=0
        )
        assert digest_of(saved) == digests[step], id


def assert_nothing_is_left(conductor):
    cluster = conductor.cluster
    assert not cluster.site.processes()
    assert not cluster.s3.uploads(cluster.bucket["path"])
    sealed = {(c.place, f"{c.id}/{name}") for c in conductor.auditor.copies for name in c.files}
    found = {(place, name) for place, store in conductor.census.stores.items() for name in store.names()}
    strays = [f"{name} on {place}" for place, name in found - sealed if not _BELONGS.fullmatch(name)]
    assert not strays, "\n".join(strays)
    on_nodes = [f"{copy.id} on {copy.place}" for copy in conductor.auditor.copies if copy.place.node]
    assert not on_nodes, "\n".join(on_nodes)


def assert_every_failure_was_explained(cluster):
    """A rank may also fail in a collective, because another is gone."""
    for job in range(1, cluster.jobs + 1):
        for event in (event for rank in range(len(RANKS)) for event in cluster.events(job, rank)):
            assert event.get("is_ours", True) or "gloo" in event["error"], event["error"]
        assert not _A_BUG.search(log := (cluster.folder / f"{job}.log").read_text()), log
    for done in cluster.finished_commands:
        assert done.returncode in (0, 1, 3, -9) and not _A_BUG.search(done.stderr), done
