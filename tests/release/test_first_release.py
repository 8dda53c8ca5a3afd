"""Runs the Python code of commit 5a17e78 on what this checkout stores.

That code gets this checkout's C++ module, whose checksums it needs, so that nothing has to be compiled.
"""

import json
import os
import subprocess
import sys
import textwrap
from functools import partial
from pathlib import Path

import pytest

from benchmarks.restarted_run import real_job, restart
from support.components import steps_of_weights, train
from support.histories import RandomHistory
from tierctl import _native
from tierctl.tiers.format import document

RELEASE = "5a17e78"
ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    archive = subprocess.run(["git", "-C", ROOT, "archive", RELEASE], capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout lacks commit {RELEASE}")
    folder = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    (folder / "src/tierctl" / Path(_native.__file__).name).symlink_to(_native.__file__)
    return folder / "src"


@pytest.fixture
def released_python(site, source):
    """A function that runs a program with the release."""
    prelude = f"""
import sys
sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in type(finder).__module__]
import tierctl
assert tierctl.__file__.startswith({str(source)!r}), tierctl.__file__
"""

    def run(program, *arguments):
        command = [sys.executable, "-c", prelude + textwrap.dedent(program), *arguments]
        environment = os.environ | {"PYTHONPATH": str(source)}
        done = subprocess.run(command, env=environment, cwd=site.folder, capture_output=True, text=True)
        assert done.returncode in (0, 1) and "Traceback" not in done.stderr, done.stderr
        return done

    return run


@pytest.fixture
def released(site, released_python):
    """A function that runs a command of the release."""
    program = 'import runpy; runpy.run_module("tierctl", run_name="__main__")'
    return partial(released_python, program, "-c", site.policy_file)


def test_it_reads_a_run_that_uses_neither_feature(site, released):
    train(site.policy(host={}, nvme={}, lustre={"compress": "zstd"}), [1, 2])
    assert not [path for path in site.folder.rglob("*.json") if b'"format":2' in path.read_bytes()]
    assert "4 copies are whole" in released("verify").stdout
    assert released("restore", "2", "--to", "then").returncode == 0
    site.cli("restore", 2, "--to", "now")
    then, now = ((site.folder / name / "part-00000.safetensors").read_bytes() for name in ("then", "now"))
    assert then == now


@pytest.mark.parametrize("has_receipts", [False, pytest.param(True, marks=pytest.mark.long)])
def test_its_prune_clean_and_archive_destroy_nothing_in_a_run_with_components(site, released, has_receipts):
    nightly = {"promote": "nightly", "training_access": False}
    ageing = {"keep": {"last": 2}, "keep_weights": {"last": 3}}
    train(
        site.policy({"incremental": True}, nvme=ageing, lustre=ageing, archive=nightly | ageing), range(1, 5)
    )
    site.cli("archive")
    assert (site.steps("archive"), steps_of_weights(site, "archive")) == ([3, 4], [2, 3, 4])
    for receipt in () if has_receipts else site.folder.glob("lustre/run/marks/receipt-*"):
        receipt.unlink()  # A mark that it cannot read stops deletions.
    for path in site.folder.rglob("*"):  # Old files without a manifest look like leftovers.
        os.utime(path, (1, 1))

    def stored():
        files = (
            path for kind in ("step-", "weights-", "base-") for path in site.folder.glob(f"*/run/{kind}*/*")
        )
        return {path: path.read_bytes() for path in (*files, *site.folder.glob("*/run/marks/*"))}

    before, last = stored(), {"keep": {"last": 1}}
    site.policy(nvme=last, lustre=last, archive=nightly | last)
    for command in ("prune", "clean", "archive"):
        released(command)
        assert before.items() <= stored().items(), command
    site.cli("verify")


@pytest.mark.long
def test_it_lists_prunes_and_rolls_back_a_compacted_run(site, released):
    policy = site.policy(nvme={"keep": {"last": 3}}, lustre={"keep": {"last": 3}})
    real_job(policy)
    restart(policy, 30)
    assert len(list(site.root("lustre").glob("run/marks/start-*"))) < 20
    newest, second, _ = ids = [entry["id"] for entry in site.json("ls")]
    assert [entry["id"] for entry in json.loads(released("ls", "--json").stdout)] == ids
    assert released("rollback", second).returncode == released("prune").returncode == 0
    assert site.json("show")["id"] == second != newest
    site.cli("verify")


@pytest.mark.long
def test_it_resumes_a_compacted_run_and_copies_its_summary_whole(site, released_python):
    policy = site.policy(nvme={"keep": {"last": 3}}, lustre={"keep": {"last": 3}})
    real_job(policy)
    restart(policy, 20)
    site.wipe("nvme")
    before = site.json("show")
    program = """
        import torch
        with tierctl.Checkpointer(sys.argv[1]) as ckpt:
            state = {"weight": torch.zeros(256)}
            ckpt.save(ckpt.restore(state).step + 1, state)
    """
    assert released_python(program, policy).returncode == 0
    site.wipe("lustre")
    after = site.json("show")
    assert after["step"] == before["step"] + 1
    assert all(generation["by"] == "job" for generation in after["lineage"])


def test_it_finds_the_same_live_line_with_and_without_summaries(site, released_python):
    cases = []
    for history in map(RandomHistory, range(15)):
        copies = [document.encode(copy).decode() for copy in history.checkpoints]
        for marks in (history.marks, history.files + history.returned_marks()):
            cases.append((copies, {mark.name: document.encode(mark).decode() for mark in marks}))
    (site.folder / "cases.json").write_text(json.dumps(cases))
    program = """
        import json
        from tierctl.policies.lineage import Lineage
        from tierctl.tiers import document, manifest, marks
        from tierctl.tiers.inventory import Inventory, Listing

        for texts, files in json.load(open("cases.json")):
            copies = [document.decode(manifest.Manifest, text.encode(), "a copy") for text in texts]
            found = {name: marks.decode_mark(name, text.encode(), name) for name, text in files.items()}
            inventory = Inventory({"lustre": Listing({copy.id: copy for copy in copies}, marks=found)})
            print(Lineage(inventory).highest, list(Lineage(inventory).live), sorted(inventory.marks.labels))
    """
    answers = released_python(program).stdout.splitlines()
    assert len(set(answers)) == 15 and answers[::2] == answers[1::2]


@pytest.mark.long
def test_the_next_job_compacts_what_it_stored(site, released_python):
    policy = site.policy(nvme={"keep": {"last": 3}}, lustre={"keep": {"last": 3}})
    program = """
        import torch
        for step in range(1, 15):
            with tierctl.Checkpointer(sys.argv[1]) as ckpt:
                ckpt.restore(state := {"weight": torch.zeros(256)})
                ckpt.save(step, state)
    """
    assert released_python(program, policy).returncode == 0
    real_job(policy)
    assert all(len(list(site.root(tier).glob("run/marks/start-*"))) <= 6 for tier in ("nvme", "lustre"))
    assert [generation["by"] for generation in site.json("show")["lineage"]] == ["job"] * 15
