"""A file that an earlier writer left in an unsealed copy is kept only if it is good."""

import os
import shutil

import pytest

from support.commands import import_step
from support.ranks import node_policy, results_of

SAVE = """
    with tierctl.Checkpointer(policy) as ckpt:
        ckpt.restore(filled(0))
        ckpt.save(step, filled(10 * step + rank))
"""


def on(node):
    return {"env": os.environ | {"TIERCTL_NODE": node}}


def cut(path):
    os.truncate(path, 100)


def flip(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def unsealed(site, name):
    [path] = site.root("lustre").glob(f"run/step-00000001-*/{name}")
    return path


def test_one_writer_sends_again_only_what_is_bad(site):
    site.policy(lustre={}, archive={"promote": "nightly", "faulty": True})
    import_step(site, 1)
    for damage, sent in ((flip, 1), (lambda path: None, 0)):
        with site.fault("archive", "Unreachable", "write", "*/manifest.json"):
            site.cli("archive", status=1)
        damage(next(site.root("archive").glob("run/step-*/files/weights")))
        with site.fault("archive", "note", "write", "*/weights") as writes:
            site.cli("archive")
        assert len(writes.calls) == sent
        site.cli("verify")
        site.wipe("archive")


@pytest.mark.slow
def test_promote_on_many_nodes_reads_back_and_seals_no_bad_file(site):
    node_policy(site, nvme={}, lustre={"promote": "manual", "faulty": True})
    results_of(site, "ab", SAVE, step=1)
    for damage in (cut, flip):
        with site.fault("lustre", "note", "got", "*.safetensors") as reads:
            site.cli("promote", 1, "--to", "lustre", status=1, **on("b"))
        assert (
            sum(call.size for call in reads.calls) >= unsealed(site, "part-00001.safetensors").stat().st_size
        )
        damage(unsealed(site, "part-00001.safetensors"))
        assert "rank 1 are missing" in site.cli("promote", 1, "--to", "lustre", status=1, **on("a")).stderr
        with site.fault("lustre", "note", "got", "*/part-00000.safetensors") as reads:
            site.cli("promote", 1, "--to", "lustre", **on("b"))
        assert sum(call.size for call in reads.calls) < 100
        site.cli("verify")
        site.wipe("lustre")


@pytest.mark.slow
def test_the_movers_seal_no_bad_file_and_keep_the_good_ones(site):
    node_policy(site, nvme={}, lustre={})
    results_of(site, "abc", SAVE, step=1)
    site.wait_for_processes()
    shutil.rmtree(site.root("lustre") / "run" / "leases", ignore_errors=True)
    unsealed(site, "manifest.json").unlink()
    cut(unsealed(site, "part-00000.safetensors"))
    flip(unsealed(site, "part-00001.safetensors"))
    node_policy(site, nvme={}, lustre={"faulty": True})
    site.fault("lustre", 0.3, "write", "*/step-00000001-*/part-00001.safetensors")
    with site.fault("lustre", "note", "write", "*/step-00000001-*/part-*") as writes:
        results_of(site, "abc", SAVE, step=2)
    assert site.steps("lustre") == [1, 2]
    site.cli("verify")
    assert sorted(call.name[-17:] for call in writes.calls) == ["00000.safetensors", "00001.safetensors"]
    assert not list(site.root("lustre").glob("run/*/notes/*"))
