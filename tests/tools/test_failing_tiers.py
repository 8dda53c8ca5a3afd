"""A tier that is full, hangs or is refused is named in the error, and affects no other tier."""

import pytest
import torch

import tierctl
from support.commands import listed, save_steps
from support.machine import run_with_mount
from support.proxy import Proxy, override_exchanges
from support.training import filled

pytestmark = pytest.mark.slow

NIGHTLY = {"promote": "nightly"}


@pytest.mark.parametrize("compress", ["none", "zstd"])
@pytest.mark.parametrize("driver", ["lustre", "fsspec"])
def test_a_file_system_that_fills_up_in_mid_copy(site, driver, compress):
    """Someone else takes the space once the plan has been made, as on any shared disk."""
    small = site.folder / "small"
    small.mkdir()
    path = f"file://{small}/ckpt" if driver == "fsspec" else f"{small}/ckpt"
    cramped = {"driver": driver, "path": path, "compress": compress, **NIGHTLY}
    site.policy(nvme={"faulty": True}, small=cramped, archive=NIGHTLY)
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        ckpt.save(1, {"noise": torch.randn(3 << 20)})
    program = """
        import glob, os, subprocess, sys
        from support.faulty import Fault
        from tierctl.tools.cli import build
        policy, small, faults = sys.argv[1:]
        command = [sys.executable, "-m", "tierctl", "-c", policy, "archive"]
        with Fault(faults, "hang", "read", "*.safetensors") as fault:
            archive = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
            fault.wait_until_hit()
            with open(f"{small}/other", "wb") as other:
                other.write(bytes(10 << 20))
        said = archive.communicate()[1]
        assert archive.returncode == 1 and 'tier "small"' in said and "Traceback" not in said, said
        assert "No space" in said or "is full" in said, said
        assert not glob.glob(f"{small}/**/manifest.json", recursive=True)
        assert glob.glob(f"{os.path.dirname(small)}/archive/**/manifest.json", recursive=True)
        os.unlink(f"{small}/other")
        for words in (["archive"], ["verify", "--from", "small", "1"]):
            assert not build((words[0],)).main(["-c", policy, *words], standalone_mode=False)
    """
    run_with_mount(site, f"-t tmpfs -o size=16m none {small}", program, small, site.folder / "faults/nvme")


@pytest.mark.parametrize(
    ("call", "name"),
    [("list", "*"), ("block", "*.safetensors"), ("read", "*.safetensors"), ("write", "*/manifest*")],
)
def test_a_call_that_never_returns(site, call, name):
    def policy(**settings):
        stuck = {"driver": "shared", "faulty": True, **NIGHTLY, **settings}
        site.policy(nvme={}, lustre={}, stuck=stuck, archive=NIGHTLY)

    policy()
    save_steps(site, [1])
    policy(timeout="0.5s")
    with site.fault("stuck", "hang", call, name):
        assert 'tier "stuck": no answer for 0.5 s' in site.cli("archive", status=1).stderr
    policy()
    assert listed(site) == {1: ["nvme", "lustre", "archive"]}
    site.cli("archive")
    assert tierctl.load(site.copies("stuck")[0])["weights"].equal(filled(1)["weights"])


def test_a_tier_that_residency_refuses_is_not_called_unreachable(site, s3):
    with Proxy(s3.endpoint) as proxy:
        proxy.on_request = override_exchanges(
            lambda e: e.method == "HEAD" or "location" in e.path, refusal=(403, "AccessDenied")
        )
        path = site.policy(nvme={}, archive=s3.tier(endpoint_url=proxy.endpoint, region="paris"))
        path.write_text(f"residency: {{regions: [paris]}}\n{path.read_text()}")
        table = site.cli("status").stdout
        site.cli("report", "--to", "page.html", status=1)
        drilled = site.json("drill", "--from", "archive", status=1)
    for shown in (table, (site.folder / "page.html").read_text()):
        assert "refused for residency" in shown and "unreachable" not in shown
    assert drilled["tiers"][0]["result"] == "refused"
