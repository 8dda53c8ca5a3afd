"""Options and paths as people type them give the clean form's result, or a message that names the cause."""

import pytest
import torch
from safetensors.torch import load_file

import tierctl
from support.commands import import_step, tree, write_folder
from support.ftp import FtpServer

pytestmark = pytest.mark.slow

ODD = "a b é [1] {x} #2 50%20 +&'"


@pytest.fixture
def ftp(tmp_path_factory):
    server = FtpServer(tmp_path_factory.mktemp("ftp"))
    yield server
    server.stop()


def exercise(site, tier, names):
    """Saves, copies, exports and imports through the tier. `names` lists its files without tierctl."""
    spare = {"driver": "shared", "promote": "manual", "training_access": False}
    site.policy(run="été 2026", **{"très vite": tier, "spare": spare})
    site.policy_file = site.policy_file.rename(site.folder / f"{ODD}.yaml")
    weights, there = torch.arange(5.0), "tre\u0300s vite "
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        ckpt.save(1, {"model": {"w": weights}})
    assert any(f"{ODD}/été 2026/step-00000001" in name for name in names())

    site.cli("promote", 1, "--from", there, "--to", "spare")
    site.cli("rm", 1, "--from", there)
    assert not any("step-00000001" in name and "manifest" in name for name in names())
    site.cli("promote", 1, "--to", there)
    site.cli("export", 1, "--from", there, "--to", f"export {ODD}/")
    assert load_file(site.folder / f"export {ODD}" / "model.safetensors")["w"].equal(weights)

    source = write_folder(site.folder / f"from {ODD}" / "checkpoint-2", **{f"{ODD}__{ODD}": b"2"})
    site.cli("import", f"{source}/", "--settle", 0, "--force")
    site.cli("restore", "--from", there, "--to", f"back {ODD}//")
    assert tree(site.folder / f"back {ODD}") == tree(source)


@pytest.mark.parametrize("driver", ["memory", "local", "shared", "lustre", "fsspec"])
def test_an_odd_folder_works_with_every_command(site, driver):
    root = site.memory if driver == "memory" else site.folder
    path = f"{'FILE://' * (driver == 'fsspec')}{root}/{ODD}//"
    exercise(site, {"driver": driver, "path": path}, lambda: map(str, (root / ODD).rglob("manifest.json")))


@pytest.mark.parametrize("driver", ["s3", "fsspec"])
def test_an_odd_prefix_in_a_bucket_works_with_every_command(site, s3, driver):
    bucket = s3.tier()
    tier = bucket if driver == "s3" else {"driver": driver, "options": {"endpoint_url": s3.endpoint}}
    exercise(site, tier | {"path": f"{bucket['path']}/{ODD}//"}, lambda: s3.keys(bucket))


def test_an_odd_folder_over_ftp_works_with_every_command(site, ftp):
    tier = {"driver": "fsspec", "path": ftp.url(f"{ODD}//")}
    exercise(site, tier, lambda: map(str, ftp.root.rglob("manifest.json")))


def test_size_and_simulate_take_what_a_policy_does(site):
    site.policy(é={"driver": "shared", "keep": {"milestones": {"tokens": "1T"}}})
    forms = {
        "--bytes": ("80000000000", "80 gb"),
        "--nodes": ("10000", "1e4"),
        "--dp": ("1000", "1_000"),
        "--days": ("0.5", "12 H"),
        "--mtbf": ("90m", "1H30M"),
        "--stall": ("90s", "1.5 min"),
        "--per-step": ("tokens=2000000", "tokens = 2M"),
        "--rate": ("é=1073741824", "e\u0301=1 GiB/s, 1GiBps"),
    }
    more = {"--seed": ("1000", "1e3"), "--restart": ("0", "0 min"), "--every": ("90m,2h", "1.5h, 2H")}
    for command, given in (("size", forms), ("simulate", forms | more)):
        clean, typed = ([f"{option}={both[which]}" for option, both in given.items()] for which in (0, 1))
        assert site.json(command, *typed) == site.json(command, *clean)


def test_the_largest_count_gives_a_result(site):
    site.policy(host={}, nvme={"keep": {"last": 3}})
    for command in ("size", "simulate"):
        site.cli(command, "--bytes", "1GB", "--nodes", "1e18", "--dp", "1e18", "--days", 1)


def test_steps_times_and_metrics_arrive_as_meant(site):
    site.policy(timezone="Europe/Paris", lustre={})
    times = ["2026-03-08 23:30", "2026-03-08t22:30z", "2026-03-08 22:30:00 UTC", "2026-03-08 17:30:00 -0500"]
    for time, step in zip(times, ["0", "1e3", "10_000", "20K"], strict=True):
        metrics = ["--metric", " val loss = 2E-4", "--metric", "tokens=1.5B", "--metric", "acc@k=5=1_000"]
        folder = write_folder(site.folder / f"from {step}")
        site.cli("import", folder, "--step", step, "--time", time, "--settle", "0 s", *metrics)
    entries = site.json("ls")
    assert [entry["step"] for entry in entries] == [20_000, 10_000, 1000, 0]
    for entry in entries:
        assert entry["time"] == "2026-03-08T22:30:00+00:00"
        assert entry["metrics"] == {"val loss": 0.0002, "tokens": 1_500_000_000, "acc@k=5": 1000}
    assert site.json("show", "LATEST")["step"] == 20_000
    site.cli("status", "--max-age", "lustre = 99 Weeks 1e4d", "--until", "2090-03-01", "--timeout", "1 Min")
    site.cli("rm", "10_000")
    assert [event["action"] for event in site.json("log", "10_000", "-n", "1e0")] == ["delete"]


AMBIGUOUS = [
    (["annotate", 1, "loss=1,83"], "not a number"),
    (["annotate", 1, "a=1,b=2"], "several pairs"),
    (["annotate", 1, "a==1"], 'one "="'),
    (["import", "out/checkpoint-1", "--step", "10,000"], "leave out the commas"),
    (["import", "out/checkpoint-1", "--time", "03/08/2026"], "like 2026-03-08"),
    (["import", "out/checkpoint-1", "--time", "2026-03-08+01:00"], "like 2026-03-08"),
    (["import", "", "--step", 2], "path is empty"),
    (["restore", "--to", "s3://bucket/out"], "is a URL"),
    (["restore", "--to", "~no-such-user/out"], "no known home folder"),
    (["export", "--to", ""], "path is empty"),
    (["export", "--to", "dir", "--format", "DCP", "--max-shard-size", "5 GB"], "is for safetensors"),
    (["report", "--to", "pages/"], "is a folder"),
    (["report", "--to", "out"], "is a folder"),
    (["init", "out"], "is a folder"),
    (["promote", 1, "--to", "Lustre"], 'did you mean "lustre"'),
    (["rm", 1, "--from", ""], "name is empty"),
    (["status", "--max-age", "6M"], "minutes or months"),
    (["size", "--bytes", "1TB", "--rate", "lustre=1,5GB/s"], "separates two rates"),
    (["size", "--params", "1e30", "--optimizer", "AdamW-Mixed"], "at most 1e18"),
]


def test_an_ambiguous_form_is_bad_usage_with_its_cause_and_changes_nothing(site):
    site.policy(lustre={})
    import_step(site, 1)
    before = tree(site.folder)
    for arguments, cause in AMBIGUOUS:
        assert cause in site.cli(*arguments, status=2).stderr, arguments
    assert tree(site.folder) == before
