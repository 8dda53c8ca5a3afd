import os
import subprocess
import sys

import pytest

from support.commands import import_step, on_terminal, save_steps, stored
from tierctl.tools.cli import COMMANDS

NEEDING_A_RUN = {
    "check": [], "ls": [], "show": [], "status": [], "log": [], "promote": [], "restore": ["--to", "dir"],
    "archive": [], "prune": [], "pin": ["1", "v1"], "unpin": ["v1"], "annotate": ["1", "a=1"],
    "rollback": ["1"], "rm": ["1"], "verify": [], "clean": [], "import": ["out/checkpoint-1"],
    "export": ["--to", "dir"], "bench": [], "simulate": [], "size": [], "drill": [], "report": ["--json"],
}  # fmt: skip
NAMING_STEP_7 = [
    ["show", "7"], ["log", "7"], ["promote", "7"], ["restore", "7", "--to", "dir"], ["pin", "7", "v1"],
    ["annotate", "7", "a=1"], ["rollback", "7"], ["rm", "7"], ["verify", "7"], ["unpin", "7"],
    ["export", "7", "--to", "dir"],
]  # fmt: skip


def test_the_help_lists_every_command(site):
    shown = site.cli("--help", policy=False).stdout
    assert all(f"\n  {name} " in shown for name in COMMANDS)
    assert {*COMMANDS} - {*NEEDING_A_RUN} == {"init", "schema", "demo"}


def test_a_bad_policy_is_one_message_with_its_line_from_every_command(site):
    site.policy_file.write_text("run: a\ntiers:\n  - {name: a, driver: local, path: a, kep: {last: 1}}\n")
    for name, arguments in NEEDING_A_RUN.items():
        message = site.cli(name, *arguments, status=2).stderr
        assert message.count("\n") == 1 and "run.yaml:3" in message and 'did you mean "keep"' in message


def test_an_unmounted_tier_never_looks_like_an_empty_run(site):
    site.policy(lustre={"path": str(site.folder / "mount" / "ckpt")})
    (site.folder / "out" / "checkpoint-1").mkdir(parents=True)
    for name in NEEDING_A_RUN.keys() - {"clean", "status"}:
        assert "mount it" in site.cli(name, *NEEDING_A_RUN[name], status=1).stderr, name
    assert "mount it" in site.cli("status", "--max-age", "1d", status=1).stderr
    assert not (site.folder / "mount").exists()


def test_an_unknown_checkpoint_is_status_3_and_changes_nothing(site):
    site.policy(lustre={})
    import_step(site, 1)
    before = stored(site)
    for arguments in NAMING_STEP_7:
        message = site.cli(*arguments, status=3).stderr
        assert message.startswith("tierctl: error: ") and message.count("\n") == 1
    assert stored(site) == before


@pytest.mark.parametrize(
    "arguments",
    [["promote", "--to"], ["verify", "--from"], ["rm", "1", "--from"], ["log", "--tier"]],
    ids=lambda arguments: arguments[0],
)
def test_an_unknown_tier_is_bad_usage(site, arguments):
    site.policy(lustre={})
    import_step(site, 1)
    assert 'did you mean "lustre"' in site.cli(*arguments, "lustr", status=2).stderr


def test_the_policy_comes_before_or_after_the_command_or_from_the_environment(site):
    assert "TIERCTL_POLICY" in site.cli("ls", policy=False, status=2).stderr
    site.policy(lustre={})
    assert site.json("ls", "-c", site.policy_file, policy=False) == []
    assert site.json("ls", policy=False, env=os.environ | {"TIERCTL_POLICY": str(site.policy_file)}) == []


def test_a_dry_run_changes_nothing(site):
    site.policy(nvme={}, lustre={}, archive={"promote": "nightly"})
    save_steps(site, [1, 2, 3])
    site.cli("pin", 3, "v3")
    site.policy(nvme={"keep": {"last": 1}}, lustre={}, archive={"promote": "nightly"})
    (site.folder / "checkpoint-9").mkdir()
    (site.folder / "checkpoint-9" / "weights").write_text("9")
    before = stored(site)
    for arguments in (
        ["promote", 1], ["archive"], ["prune"], ["pin", 1, "v1"], ["unpin", "v3"], ["annotate", 1, "a=1"],
        ["rollback", 1], ["rm", 1], ["clean"], ["import", "checkpoint-9", "--settle", 0],
        ["restore", "--to", "dir"],
    ):  # fmt: skip
        assert "would " in site.cli(*arguments, "--dry-run").stdout, arguments
        assert stored(site) == before, arguments
    assert not (site.folder / "dir").exists()


def test_everyday_commands_import_neither_torch_nor_boto3(site):
    site.policy()
    save_steps(site, [1])
    for name in ("ls", "show", "status", "archive", "verify"):
        command = [sys.executable, "-X", "importtime", *site.command(name)[1:]]
        imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        assert "tierctl.tools.cli" in imported and " torch" not in imported and " boto3" not in imported


def test_a_reader_that_leaves_early_causes_no_error_message(site):
    site.policy(lustre={})
    import_step(site, 1)
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run(site.command("ls"), stdout=writing, stderr=subprocess.PIPE, text=True)
    os.close(writing)
    assert done.stderr == ""


def test_a_transfer_shows_a_bar_on_a_terminal_and_plain_lines_elsewhere(site):
    site.policy(lustre={}, archive={"promote": "manual"})
    save_steps(site, [1, 2])
    status, shown = on_terminal(site, "promote", 1)
    assert status == 0 and "━" in shown and "step 1: lustre -> archive" in shown
    piped = site.cli("promote", 2)
    assert piped.stdout.startswith("copied step-00000002") and "\x1b" not in piped.stdout + piped.stderr


def test_names_labels_and_metrics_stay_text(site):
    site.policy(run="a b {x} $$(touch pwned)", lustre={}, archive={"promote": "manual"})
    label, metric = "../../[red]x[/red] %s", "[bold]../loss"
    folder = site.folder / "a\x1b[2J\nforged-5"
    folder.mkdir()
    (folder / "b\x1b[2J\nforged").write_text("5")
    shown = site.cli("import", folder, "--step", 5, "--settle", 0, "--metric", f"{metric}=1").stdout
    shown += site.cli("pin", 5, label).stdout
    shown += on_terminal(site, "promote", label)[1].split("copied")[1].split("\r")[0]
    for name in ("ls", "show", "log", "status"):
        shown += site.cli(name).stdout

    assert "\x1b" not in shown and "\nforged" not in shown
    assert f"{metric}=1  {label}" in shown
    [entry] = site.json("ls")
    assert (entry["pins"], entry["metrics"]) == ([label], {metric: 1})
    assert not [
        path for path in site.folder.parent.rglob("*") if "[red]" in path.name or path.name == "pwned"
    ]
