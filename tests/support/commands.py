"""Runs with checkpoints in them, and terminals, for the tests of the commands."""

import os
import pty
import subprocess
from contextlib import suppress

import tierctl
from support.training import filled


def save_steps(site, steps, *, metrics=None, resume=False, size=1000):
    """One job. `metrics` has one dict for each step."""
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        if resume:
            ckpt.restore(filled(0, size))
        for index, step in enumerate(steps):
            ckpt.save(step, filled(step, size), metrics=metrics and metrics[index]).wait()


def restored_step(site, checkpoint="latest"):
    state = filled(0)
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        restored = ckpt.restore(state, checkpoint)
    assert state["weights"].eq(restored.step).all()
    return restored.step


def listed(site):
    """The tiers of each step that `ls` shows."""
    return {entry["step"]: entry["tiers"] for entry in site.json("ls")}


def write_folder(path, **files):
    """Another tool's checkpoint. A double underscore in a keyword stands for a slash."""
    path.mkdir(parents=True, exist_ok=True)
    for name, content in (files or {"weights": path.name.encode()}).items():
        file = path / name.replace("__", "/")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
    return path


def import_step(site, step, *options):
    folder = write_folder(site.folder / "out" / f"checkpoint-{step}")
    return site.cli("import", folder, "--settle", "0", *options)


def tree(folder):
    """Every name below it, with each file's bytes."""
    return {str(p.relative_to(folder)): p.read_bytes() if p.is_file() else None for p in folder.rglob("*")}


def stored(site):
    """All that lies on the tiers, to show that a command changed nothing."""
    return [tree(site.root(tier)) for tier in ("host", "nvme", "lustre", "archive")]


def on_terminal(site, *arguments, typing=""):
    """The exit status, and all that the terminal showed."""
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm-256color", "COLUMNS": "160"}
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    with subprocess.Popen(site.command(*arguments), env=environment, **streams) as process:
        os.close(theirs)
        os.write(ours, typing.encode())
        shown = b""
        with suppress(OSError):  # How a terminal says that its last user has gone.
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    return process.returncode, shown.decode()
