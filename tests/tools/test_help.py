"""The command line can be learnt from --help: its groups, its examples and its shell completion."""

import os
import pkgutil
import shlex
import shutil
import subprocess
import sys
from glob import glob

import pytest
import torch

import tierctl
from support.commands import write_folder
from tierctl.tools import commands
from tierctl.tools.cli import COMMANDS, build
from tierctl.tools.commands import GROUPS

TOO_SLOW_TO_RUN = ("tierctl demo", "tierctl bench --to", "-- python train.py")


def examples_of(name):
    lines = build((name,)).commands[name].epilog.splitlines()
    return [line.strip() for line in lines if line.startswith("  tierctl ")]


def test_each_module_of_a_command_is_in_one_group():
    modules = [module.name.rstrip("_") for module in pkgutil.iter_modules(commands.__path__)]
    assert sorted(modules) == sorted(COMMANDS), "add the command to GROUPS in tools/commands/__init__.py"


def test_the_help_gives_each_command_one_whole_line_under_its_heading(site):
    shown = site.cli("--help", "ls", policy=False, env=os.environ | {"COLUMNS": "80"}).stdout
    assert max(map(len, shown.splitlines())) <= 80
    sections = {lines[0]: lines[1:] for lines in map(str.splitlines, shown.split("\n\n"))}
    built = build().commands
    for heading, names in GROUPS.items():
        summaries = [[name, built[name].help.split("\n\n")[0].strip()] for name in names]
        assert [line.split(maxsplit=1) for line in sections[f"{heading}:"]] == summaries


@pytest.mark.parametrize("name", COMMANDS)
def test_each_commands_help_has_examples_that_it_accepts(name, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    group = build((name,))
    group.main([name, "--help"], "tierctl", standalone_mode=False)
    shown = capsys.readouterr().out
    assert examples_of(name), 'end the docstring of the command with a paragraph "Examples:"'
    assert max(map(len, shown.splitlines())) <= 80
    for example in examples_of(name):
        assert f"  {example}\n" in shown
        words = shlex.split(example.partition(" > ")[0])[1:]
        position = words.index(name)
        parent = group.make_context("tierctl", words[: position + 1])
        group.commands[name].make_context(name, words[position + 1 :], parent)


@pytest.mark.slow
def test_the_examples_work(site):
    """Each runs in a fresh copy of one project, which has the steps, tiers and folders that they name."""
    project, template = site.folder / "project", site.folder / "template"
    project.mkdir()
    tiers = {name: {"path": str(project / name)} for name in ("nvme", "lustre", "archive")}
    with tierctl.Checkpointer(site.policy({"every": "1h"}, run="llama-7b", **tiers)) as ckpt:
        for step in (500, 1000):
            ckpt.save(step, {"model": torch.nn.Linear(4, 4)}, pin="v1.0" if step == 500 else None).wait()
    site.wait_for_processes()
    (project / "policies").mkdir()
    for path in ("run.yaml", "policies/llama.yaml"):
        shutil.copy(site.policy_file, project / path)
    for folder in ("checkpoint-1500", "final"):
        write_folder(project / "out" / folder)
    project.rename(template)
    (empty := site.folder / "empty").mkdir()

    for name in COMMANDS:
        for example in (e for e in examples_of(name) if not any(slow in e for slow in TOO_SLOW_TO_RUN)):
            shutil.rmtree(project, ignore_errors=True)
            shutil.copytree(template, project)
            line = example.partition(" > ")[0].replace("/lustre/ckpt", str(project / "lustre"))
            words = [path for word in shlex.split(line)[1:] for path in expanded(word, project)]
            more = {"import": ["--settle", "0"], "init": ["--dry-run"]}.get(name, [])
            site.cli(*words, *more, policy=False, cwd=empty if name == "init" else project)


def expanded(word, folder):
    return glob(word, root_dir=folder) if "*" in word else [word]


def in_shell(site, script):
    path = os.pathsep.join([os.path.dirname(sys.executable), os.defpath])
    environment = os.environ | {"PATH": path, "HOME": str(site.folder)}
    command = ["bash", "--norc", "-ec", script]
    done = subprocess.run(
        command, cwd=site.folder, env=environment, capture_output=True, text=True, timeout=150
    )
    assert done.returncode == 0 and not done.stderr, done
    return done.stdout.splitlines()


@pytest.mark.slow
def test_bash_completes_commands_options_and_choices_without_touching_a_tier(site):
    site.policy(lustre={"faulty": True})
    expected = {
        "tierctl r": "report restore rollback rm",
        "tierctl --version -vv -c run.yaml verify latest --from lustre --r": "--repair",
        "tierctl export --format d": "dcp",
        "tierctl size --optimizer weights": "weights-bf16 weights-fp32",
    }
    script = """
        tierctl --install-completion > /dev/null
        source ~/.bashrc
        press_tab() {
            COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
            $(complete -p tierctl | sed -E 's/.* -F (\\S+).*/\\1/') tierctl
            echo "${COMPREPLY[*]}"
        }
    """
    with site.fault("lustre", "note") as calls:
        completions = in_shell(site, script + "".join(f"\npress_tab {line}" for line in expected))
    assert completions == list(expected.values())
    assert not calls.was_hit and not site.root("lustre").exists()


@pytest.mark.parametrize("shell", ["zsh", "fish"])
def test_zsh_and_fish_get_a_script_and_whole_summaries(site, shell):
    def ask(request, **variables):
        environment = os.environ | variables | {"_TIERCTL_COMPLETE": f"{request}_{shell}"}
        return site.cli(policy=False, env=environment).stdout

    assert f"_TIERCTL_COMPLETE=complete_{shell}" in ask("source")
    offered = ask("complete", _TYPER_COMPLETE_ARGS="tierctl pru", _TYPER_COMPLETE_FISH_ACTION="get-args")
    assert "prune" in offered and build(("prune",)).commands["prune"].short_help in offered
