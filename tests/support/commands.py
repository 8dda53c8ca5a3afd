"""Helpers for the tests of commands: runs with checkpoints in them, and a terminal."""

import io
import json
import os
import pty
from contextlib import redirect_stdout, suppress

import tierctl
from support.training import filled
from tierctl.tools.cli import build


def save_steps(site, steps, *, metrics=None, resume=False, size=1000):
    """Saves these steps in one job. `metrics` has one dict for each step."""
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        if resume:
            ckpt.restore(filled(0, size))
        for index, step in enumerate(steps):
            ckpt.save(step, filled(step, size), metrics=metrics and metrics[index]).wait()


def restored_step(site, checkpoint="latest"):
    """Restores a checkpoint that `save_steps` saved, checks its weights, and returns its step."""
    state = filled(0)
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        restored = ckpt.restore(state, checkpoint)
    assert state["weights"].eq(restored.step).all()
    return restored.step


def listed(site):
    """Maps each step that `ls` shows to its tiers."""
    return {entry["step"]: entry["tiers"] for entry in site.json("ls")}


def write_folder(path, **files):
    """Writes a checkpoint folder as another tool would. Two underscores in a keyword mean a slash."""
    path.mkdir(parents=True, exist_ok=True)
    for name, content in (files or {"weights": path.name.encode()}).items():
        file = path / name.replace("__", "/")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
    return path


def import_step(site, step, *options):
    folder = write_folder(site.folder / "out" / f"checkpoint-{step}")
    return site.cli("import", folder, "--settle", "0", *options)


def export(site, *arguments, to="out"):
    """Runs `tierctl export` in this process, which has imported torch, and returns its JSON."""
    words = ["-c", site.policy_file, "export", *arguments, "--to", site.folder / to, "--json"]
    with redirect_stdout(io.StringIO()) as shown:
        build(("export",)).main(list(map(str, words)), standalone_mode=False)
    return json.loads(shown.getvalue())


def tree(folder):
    """Maps each path below the folder to the file's bytes, or to None for a folder."""
    return {str(p.relative_to(folder)): p.read_bytes() if p.is_file() else None for p in folder.rglob("*")}


def stored(site):
    """Returns all that is stored on the tiers, to show that a command changed nothing."""
    return [tree(site.root(tier)) for tier in ("host", "nvme", "lustre", "archive")]


def on_terminal(site, *arguments, typing=""):
    """Runs a command on a pseudo-terminal. Returns its exit status and all that it showed."""
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm-256color", "COLUMNS": "160"}
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    with site.start(*arguments, env=environment, **streams) as process:
        os.close(theirs)
        os.write(ours, typing.encode())
        shown = b""
        with suppress(OSError):  # Reading fails once the command has closed the terminal.
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    return process.returncode, shown.decode()
