"""What all commands have in common: the policy, exit statuses, dry runs, -v and safe output."""

import json
import os
import re
import subprocess

import pytest

from support.commands import import_step, on_terminal, save_steps, stored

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


def run_named_by(site, *arguments, **variables):
    return site.json(*arguments, policy=False, env=os.environ | variables)["run"]


def test_the_policy_is_that_of_the_option_or_the_variable_or_else_run_yaml(site):
    for name in ("option", "variable"):
        site.policy(run=name, lustre={}).rename(site.folder / f"{name}.yaml")
    message = site.cli("ls", policy=False, status=2).stderr
    assert all(words in message for words in ("no ./run.yaml", "-c FILE", "TIERCTL_POLICY", "tierctl init"))

    site.policy(run="default", lustre={})
    assert run_named_by(site, "status") == run_named_by(site, "size", "--bytes", "1GB") == "default"
    assert run_named_by(site, "status", TIERCTL_POLICY="variable.yaml") == "variable"
    for arguments in (["-c", "option.yaml", "status"], ["status", "-c", "option.yaml"]):
        assert run_named_by(site, *arguments, TIERCTL_POLICY="variable.yaml") == "option"
    for command in (["archive"], ["simulate", "--bytes", "1GB", "--days", "1h"]):
        for policies, run in (([], "default"), (["option.yaml"], "option")):
            assert [result["run"] for result in site.json(*command, *policies, policy=False)] == [run]


def test_an_unset_shell_variable_does_not_select_run_yaml(site):
    site.policy(lustre={})
    import_step(site, 1)
    for option, variables in ((["-c", ""], {}), ([], {"TIERCTL_POLICY": ""})):
        done = site.cli(*option, "rm", 1, policy=False, env=os.environ | variables, status=2)
        assert "is empty" in done.stderr
    assert site.steps("lustre") == [1]


def levels(done):
    return {line.split(": ")[1] for line in done.stderr.splitlines()}


def test_v_logs_info_and_vv_logs_debug_before_or_after_the_command(site):
    site.policy(lustre={"faulty": True})
    cases = [(["check"], set()), (["-v", "check"], {"info"}), (["check", "--verbose"], {"info"})]
    cases += [(words.split(), {"info", "debug"}) for words in ("-vv check", "check -vv", "-v check -v")]
    with site.fault("lustre", "Denied", on="delete"):
        for arguments, expected in cases:
            done = site.cli(*arguments, "--json", status=1)
            assert levels(done) - {"error"} == expected and json.loads(done.stdout)["run"] == "run"
    assert "deleting the test file" in done.stderr


def test_v_logs_each_change_once_with_its_size_and_time(site):
    site.policy(lustre={}, archive={"promote": "manual"})
    assert 'info: imported step 1 to tier "lustre"' in import_step(site, 1, "-v").stderr
    logged = site.cli("promote", 1, "--json", "-v")
    assert logged.stderr.count('info: copied step 1 to tier "archive"') == 1 and json.loads(logged.stdout)
    restore = ["restore", "--to", "dir", "-v"]
    assert "restored" not in site.cli(*restore, "--dry-run").stderr
    assert 'info: restored step 1 from tier "lustre": read ' in site.cli(*restore).stderr
    removed = site.cli("rm", 1, "--from", "archive", "--yes", "-v").stderr
    assert re.search(r'info: deleted step 1 from tier "archive": [\d.]+ k?B in [\d.]+ s', removed)


def test_vv_logs_nothing_of_other_libraries(site, s3):
    site.policy(archive=s3.tier())
    lines = site.cli("ls", "-vv").stderr.splitlines()
    assert lines and all(line.startswith("tierctl: ") and "Authorization" not in line for line in lines)


def test_a_log_line_keeps_a_name_as_text(site):
    site.policy(run="%s {0}", lustre={}).rename(path := site.folder / "a\x1b[2J\nforged.yaml")
    [line] = site.cli("ls", "-v", "-c", path, policy=False).stderr.splitlines()
    assert '"%s {0}"' in line and line.endswith(r"a\x1b[2J\nforged.yaml")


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


def test_everyday_commands_and_the_help_import_neither_torch_nor_boto3(site):
    site.policy()
    save_steps(site, [1])
    program = """
        import sys
        from tierctl.tools.cli import build
        for name in ("ls", "show", "status", "archive", "verify"):
            assert not build((name,)).main(["-c", sys.argv[1], name], standalone_mode=False)
        assert "tierctl.tools.commands.simulate" not in sys.modules
        build()
        assert not {"torch", "boto3"} & sys.modules.keys()
    """
    site.run(program)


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
