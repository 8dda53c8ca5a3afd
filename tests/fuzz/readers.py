"""The fuzz target that changes one file of a stored run, and then reads the run in every way."""

import io
import logging
import shutil
import warnings
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import partial

from fuzz.forging import mutate
from release import stored_run

import tierctl
from tierctl.tools.cli import build

FILE_KINDS = {
    "manifest": "*/run/step-*/manifest.json",
    "record of one rank": "*/run/step-00000025-*/part-*.json",
    "record of two ranks": "*/run/step-000000[12]0-*/part-*.json",
    "record of a folder": "*/run/step-00000001-*/part-*.json",
    "mark": "lustre/run/marks/*",
    "journal": "lustre/run/journal/*",
    "frames and index": "archive/run/step-*/[ci]*/**/*.[sb]*",
}


class FuzzedRun:
    """A copy of the stored run, with the commands and calls that read each kind of file."""

    def __init__(self, site):
        self._site = site
        self._command = build()
        stored_run.copy_to(site, archive={"training_access": True})
        for mark in (site.root("archive") / "run/marks").iterdir():
            mark.unlink()  # Otherwise readers would fall back to this intact copy.
        self._output = site.folder / "output" / "inner"

    def files(self, kind):
        return sorted(self._site.folder.glob(FILE_KINDS[kind]))

    def run(self, kind, choose):
        """Changes one file of that kind. Returns how many readers refused it with a tierctl.Error."""
        path = choose(self.files(kind))
        with self.restoring_afterwards(path):
            mutate(path, choose)
            return self.read(path)

    @contextmanager
    def restoring_afterwards(self, path):
        originals = {p: p.read_bytes() for p in (path, path.with_name("manifest.json")) if p.exists()}
        try:
            yield
        finally:
            for original, data in originals.items():
                original.write_bytes(data)
            for leases in self._site.folder.glob("*/run/leases"):
                shutil.rmtree(leases)

    def read(self, path):
        """Runs every reader of that file, and returns how many refused it."""
        before = self._names()
        refusals = sum(map(self.refuses, self._readers(path)))
        assert self._names() == before, "something was written outside the folder that was named"
        return refusals

    def refuses(self, read):
        try:
            with _quiet():
                return bool(read())
        except tierctl.Error as error:
            assert not any(sign in str(error) for sign in ("MemoryError", "allocate")), error
            return True
        finally:
            shutil.rmtree(self._output, ignore_errors=True)

    def cli(self, *arguments):
        """Runs a command in this process, where no handler hides the type of an exception."""
        arguments = ["-c", self._site.policy_file, *arguments]
        try:
            return self._command.main(list(map(str, arguments)), standalone_mode=False)
        except SystemExit as ending:
            return ending.code

    def _readers(self, path):
        command = partial(partial, self.cli)
        if path.parent.name == "journal":
            return [command("log"), command("log", "--json"), command("status")]
        if path.parent.name == "marks":
            return [command("ls"), command("show"), command("status"), partial(self._restore, "latest")]
        step = int(next(name for name in path.parts if name.startswith("step-")).split("-")[1])
        readers = [
            command("show", step),
            command("show", step, "--json"),
            command("verify", step),
            command("restore", step, "--to", self._output),
            command("export", step, "--to", self._output),
            partial(self.load, step),
            partial(self._restore, step),
        ]
        return [command("ls"), *readers] if path.name == "manifest.json" else readers

    def load(self, step):
        tierctl.load(self._site.policy_file, step, rank=1 if step in (10, 20, 30) else None)

    def _restore(self, step):
        if step in (10, 20, 30):
            state = {"model": stored_run.whole_tensors(step)}
        else:
            state = stored_run.single_rank_state(blank=True)
        with tierctl.Checkpointer(self._site.policy_file) as ckpt:
            assert ckpt.restore(state, step), "it looks like a new run"

    def _names(self):
        found = self._site.folder.rglob("*")
        return {path for path in found if "leases" not in path.parts and path != self._output.parent}


@contextmanager
def _quiet():
    logging.disable(logging.WARNING)
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)
