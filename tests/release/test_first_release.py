"""Runs the Python code of commit 5a17e78 on what this checkout stores.

That code gets this checkout's C++ module, whose checksums it needs, so that nothing has to be compiled.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.components import steps_of_weights, train
from tierctl import _native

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
def released(site, source):
    """A function that runs a command of the release."""
    program = f"""
import runpy, sys
sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in type(finder).__module__]
import tierctl
assert tierctl.__file__.startswith({str(source)!r}), tierctl.__file__
runpy.run_module("tierctl", run_name="__main__")
"""

    def run(*arguments):
        command = [sys.executable, "-c", program, "-c", site.policy_file, *arguments]
        environment = os.environ | {"PYTHONPATH": str(source)}
        done = subprocess.run(command, env=environment, cwd=site.folder, capture_output=True, text=True)
        assert done.returncode in (0, 1) and "Traceback" not in done.stderr, done.stderr
        return done

    return run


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
