"""The soak test. Its seed chooses the faults, but not what the processes are doing when each one comes."""

import json
import os
import re
import subprocess
import sys
from itertools import product
from random import Random

import pytest

import tierctl
from soak.cluster import LAST, MILESTONE, NODES, RANKS, BucketProxy, Cluster
from soak.runner import STEPS_PER_ROUND, SoakRunner
from soak.scanner import recoverable
from soak.trainer import COMPARED, PIN_EVERY, digest_of, score_of
from support.ranks import Job
from support.s3 import bucket_of
from tierctl.tiers.layout import temporary_name

FAULTS = int(os.environ.get("TIERCTL_SOAK_FAULTS", 18))
SEED = int(os.environ.get("TIERCTL_SOAK_SEED", 1))

_SIGN_OF_A_BUG = re.compile(r"Traceback|\b(Assertion|Attribute|Index|Key|Type|Value|Name|Recursion)Error\b")
_EXPECTED_FILE = re.compile(r"policy\.yaml|(marks|journal)/[^./][^/]*\.json|leases/.+_(hold|sealed)_.+")
_WITHOUT_GRACE_PERIOD = """
from tierctl.engine.mover import cleanup
from tierctl.tiers import listing
from tierctl.tools.cli import main
cleanup.UNCLAIMED_GRACE_PERIOD = 0
if {has_components}:  # The weights of an interrupted copy have no lease of their own.
    listing.UNCLAIMED_GRACE_PERIOD = 0
main()
"""


@pytest.mark.soak
@pytest.mark.fresh_mover
@pytest.mark.timeout(600 + 30 * FAULTS)
@pytest.mark.parametrize("has_components", [False, True], ids=["whole", "components"])
def test_training_survives_random_faults_and_nothing_is_lost_or_left(site, s3, has_components):
    faults = FAULTS // 3 if has_components else FAULTS
    print(f"{faults} faults from seed {SEED}")
    steps = STEPS_PER_ROUND * (faults + 2)
    with BucketProxy(s3.endpoint) as proxy:
        cluster = Cluster(site, s3, proxy, steps, has_components)
        runner = SoakRunner(cluster, Random(SEED))
        try:
            runner.warm_up()
            for _ in range(faults):
                runner.run_round()
            runner.finish()
        finally:
            proxy.forwarding.set()
            cluster.end_job()
        unseen = len(runner.auditor.unseen)
        clean_up(runner)

        controls = run_control(site, steps, {copy.step for copy in runner.auditor.copies})
        assert_training_was_exact(cluster, controls)
        assert_the_policy_is_met(runner, controls[0][1])
        assert_nothing_is_left(runner)
        assert_every_failure_was_explained(cluster)
    print(
        f"faults: {dict(runner.fault_counts)}\n{steps} steps in {cluster.jobs} jobs, restored from "
        f"{dict(runner.restored_from)}, beside {len(cluster.finished_commands)} commands\n"
        f"kept forever: {len(runner.auditor.kept)}; destroyed by a fault: {runner.auditor.destroyed}; "
        f"kept as unseen: {unseen}; preemptions checked: {runner.preemptions_checked}"
    )


def clean_up(runner):
    """Runs the commands that the runbook gives for recovering from faults, and audits after each."""
    cluster, site = runner.cluster, runner.cluster.site

    def run(*arguments, nodes=("login",)):
        for node in nodes:
            cluster.finished_commands.append(done := cluster.command(*arguments, node=node).result())
            runner.audit()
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
    runner.auditor.unseen = {}  # The commands below delete them on purpose.
    for node in [*NODES, "login"]:
        for row in json.loads(run("ls", "--json", nodes=[node]).stdout):
            if any("not seen" in why for reasons in row["stays"].values() for why in reasons):
                run("status", nodes=[node])
                assert cluster.finished_commands[-1].returncode == 1, f"status does not report {row['id']}"
                for label in row["pins"]:
                    run("unpin", label, "--only", row["id"], nodes=[node])
                succeed("rm", row["id"], "--yes", node=node)
    good = recoverable(runner.auditor.copies)
    for step in set(range(PIN_EVERY, cluster.steps, PIN_EVERY)) - set(good.values()):
        run("unpin", f"v{step}")
    for copy in [copy for copy in runner.auditor.copies if copy.id not in good]:
        nodes = [copy.location.node or "login"]  # The pin may have got no further than that node.
        if is_pinned := copy.step % PIN_EVERY == 0:
            run("unpin", f"v{copy.step}", "--only", copy.id, nodes=nodes)
        if is_pinned or copy.is_damaged:
            run("rm", copy.id, "--yes", nodes=nodes)
    succeed("archive", node="login")
    for node in NODES:
        kept = json.loads(succeed("prune", "--json", node=node))["kept"]
        held = {copy["checkpoint"] for copy in kept if any("held for" in why for why in copy["reasons"])}
        for id in held - good.keys() - runner.auditor.broken:  # Shares that wait for parts that are gone.
            print(f"{id} on {node} is held for parts that are lost")
            succeed("rm", id, "--yes", node=node)
    for command, node in product(("clean", "verify"), NODES):
        succeed(command, node=node)
    sweep_bucket(cluster)


def sweep_bucket(cluster):
    """Prunes as if an hour had passed, since the age of a temporary object cannot be set. Adds one first."""
    cluster.s3.client.put_object(Bucket=bucket_of(cluster.bucket), Key=f"ckpt/run/{temporary_name()}")
    program = _WITHOUT_GRACE_PERIOD.format(has_components=cluster.has_components)
    command = [sys.executable, "-c", program, "-c", cluster.site.policy_file, "prune"]
    subprocess.run(command, env=os.environ | {"TIERCTL_NODE": "login"}, check=True, timeout=180)


def run_control(site, steps, saved):
    """Trains without tierctl. Returns each rank's losses and digests."""
    program = "from soak.trainer import control; result = control(steps, saved)"
    with Job(site, RANKS, program, steps=steps, saved=saved) as job:
        return [outcome.result for outcome in job.outcomes(timeout=120 + steps)]


def assert_training_was_exact(cluster, controls):
    for rank, (losses, digests) in enumerate(controls):
        events = [event for job in range(cluster.jobs) for event in cluster.events(job + 1, rank)]
        trained = {(event["step"], event["loss"]) for event in events if event.get("loss")}
        assert trained <= set(losses.items())
        assert events[-1] == {"digest": digests[cluster.steps]}


def assert_the_policy_is_met(runner, digests):
    cluster, copies = runner.cluster, runner.auditor.copies
    lustre, archive = ({c.step for c in copies if c.location.tier == tier} for tier in ("lustre", "archive"))
    kept = runner.auditor.kept
    assert {step for step in kept if step % PIN_EVERY == 0} | {cluster.steps} <= archive
    assert {step for step in kept if step % PIN_EVERY} | {cluster.steps} <= lustre
    assert not [copy.id for copy in copies if copy.is_diverged]
    assert cluster.has_components == any(path.startswith("base-") for copy in copies for path in copy.files)
    assert len(lustre - {min(lustre, key=score_of)}) <= LAST + 1 + cluster.steps // MILESTONE
    assert len({step for step in archive if step % PIN_EVERY}) <= LAST
    for id, step in recoverable(copies).items():
        saved = tierctl.load(cluster.site.policy_file, id, COMPARED, rank=0)
        assert digest_of(saved) == digests[step], id


def assert_nothing_is_left(runner):
    cluster = runner.cluster
    assert not cluster.site.processes()
    assert not cluster.s3.uploads(cluster.bucket["path"])
    sealed = {(at, path) for at in runner.scanner.stores for path in runner.scanner.sealed_files(at)}
    found = {(location, name) for location, store in runner.scanner.stores.items() for name in store.names()}
    strays = [
        f"{name} on {location}" for location, name in found - sealed if not _EXPECTED_FILE.fullmatch(name)
    ]
    assert not strays, "\n".join(strays)
    on_nodes = [f"{path} on {location}" for location, path in sealed if location.node]
    assert not on_nodes, "\n".join(on_nodes)


def assert_every_failure_was_explained(cluster):
    """Each failure must be a tierctl.Error, or gloo's error for a collective with a dead rank."""
    for job in range(1, cluster.jobs + 1):
        for event in (event for rank in range(len(RANKS)) for event in cluster.events(job, rank)):
            assert event.get("is_tierctl_error", True) or "gloo" in event["error"], event["error"]
        assert not _SIGN_OF_A_BUG.search(log := (cluster.folder / f"{job}.log").read_text()), log
    for done in cluster.finished_commands:
        assert done.returncode in (0, 1, 3, -9) and not _SIGN_OF_A_BUG.search(done.stderr), done
