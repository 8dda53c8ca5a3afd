"""The commands on a tier that compresses its copies."""

import os

import pytest
import torch

import tierctl
from support.commands import tree, write_folder
from support.machine import bytes_under
from support.training import assert_same, bits

ZSTD = {"compress": "zstd"}
PART = "compressed/part-00000.safetensors"


@pytest.fixture(scope="module")
def state():
    torch.manual_seed(0)
    return {"fp32": torch.randn(3 << 20), "bf16": torch.randn(1 << 20).bfloat16(), "step": 1}


def save(site, state, step=1):
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        ckpt.save(step, state)


@pytest.mark.parametrize(
    "above", [{}, {"host": {}}, {"nvme": ZSTD}], ids=["direct", "drained", "recompressed"]
)
def test_a_compressed_copy_is_smaller_and_restores_exactly(site, state, above):
    site.policy(**above, lustre=ZSTD)
    save(site, state)
    site.wipe(*above)
    assert_same(tierctl.load(site.policy_file), state)
    assert_same(tierctl.load(site.copies("lustre")[0], keys="bf16"), {"bf16": state["bf16"]})
    status, (entry,) = site.json("status")["tiers"][-1], site.json("ls")
    assert status["bytes"] < 0.85 * entry["bytes"]
    assert status["bytes"] == pytest.approx(bytes_under(site.copies("lustre")[0]), rel=0.01)


def test_restore_writes_plain_files_and_a_copy_up_is_plain_again(site, state):
    site.policy(nvme={}, lustre=ZSTD)
    save(site, state)
    plain = tree(site.copies("nvme")[0])
    site.wipe("nvme")
    site.cli("restore", "--to", site.folder / "out")
    site.cli("promote", "1", "--to", "nvme")
    assert tree(site.folder / "out") == tree(site.copies("nvme")[0]) == plain


def test_imported_files_compress_and_come_back(site, state):
    site.policy(lustre=ZSTD)
    files = {"model.bin": b"x" + bits(state["bf16"]), "inner__random": os.urandom(99_000), "config": b"{}"}
    folder = write_folder(site.folder / "checkpoint-5", empty=b"", **files)
    site.cli("import", folder, "--settle", "0")
    site.cli("verify")
    site.cli("restore", "--to", site.folder / "out")
    assert tree(site.folder / "out") == tree(folder)
    assert bytes_under(site.copies("lustre")[0]) < 0.75 * bytes_under(folder)
    site.cli("rm", "5")
    assert not list(site.root("lustre").glob("run/step-*"))


@pytest.mark.parametrize("name", [PART, "indexes/part-00000.safetensors"])
def test_damage_is_found_and_repaired_in_the_form_that_the_copy_has(site, state, name):
    site.policy(nvme={}, lustre=ZSTD)
    save(site, state)
    good = tree(site.copies("lustre")[0])
    site.flip("lustre", 1, name, at=17)
    site.policy(nvme={}, lustre={})
    assert PART in site.cli("verify", status=1).stdout
    site.cli("verify", "--repair")
    assert tree(site.copies("lustre")[0]) == good


def test_an_interrupted_copy_in_another_form_leaves_nothing_behind(site, state):
    site.policy(nvme={}, archive={"promote": "nightly", "faulty": True, **ZSTD})
    save(site, state)
    with site.fault("archive", "Unreachable", "write", "*/manifest.json"):
        site.cli("archive", status=1)
    site.policy(nvme={}, archive={"promote": "nightly"})
    site.cli("archive")
    files = {name: data for name, data in tree(site.copies("archive")[0]).items() if data is not None}
    assert files == tree(site.copies("nvme")[0])


def test_the_memory_tier_cannot_compress(site):
    with pytest.raises(tierctl.PolicyError, match=r"run.yaml:\d+: tiers\[0\].compress: .* a lower tier"):
        tierctl.load_policy(site.policy(host=ZSTD))
