"""Runs the parsers, and then the readers behind them, under atheris: `python -m fuzz [SECONDS]`, in tests/.

It stops at a finding, and leaves its input in build/fuzz/. `python -m fuzz TARGET FILE` replays that.
"""

import gc
import os
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from types import FunctionType

import atheris
from fuzz.parsers import PARSERS
from fuzz.readers import FILE_KINDS, FuzzedRun

from support.site import Site

TARGETS = ("parsers", "readers")
FINDINGS = Path(__file__).parents[2] / "build" / "fuzz"
MEMORY_MB = 2048
INSTRUMENTED = ("tierctl.tiers", "tierctl.policies", "tierctl.engine.state", "tierctl.engine.storage.reader")


def instrument():
    """Instruments each function, because atheris's import hook does not see an editable install."""
    for name in ("tierctl.engine.operations.export.plan", "tierctl.engine.api.checkpointer"):
        import_module(name)
    for found in gc.get_objects():
        if type(found) is FunctionType and (found.__module__ or "").startswith(INSTRUMENTED):
            atheris.instrument_func(found)


def fuzz(target, options):
    site = Site(Path(tempfile.mkdtemp()))
    site.memory.rmdir()  # The fuzzer ends the process without any cleanup.
    fuzzed = FuzzedRun(site)
    instrument()

    def try_one(data):
        provider = atheris.FuzzedDataProvider(data)

        def choose(items):
            return items[provider.ConsumeIntInRange(0, len(items) - 1)]

        if target == "parsers":
            choose(PARSERS)(choose)
        else:
            fuzzed.run(choose(list(FILE_KINDS)), choose)

    limits = [f"-rss_limit_mb={MEMORY_MB}", "-timeout=30", "-max_len=32", "-len_control=0"]
    atheris.Setup([sys.argv[0], *limits, f"-artifact_prefix={FINDINGS}/{target}-", *options], try_one)
    atheris.Fuzz()


def main(arguments):
    if arguments[:1] and arguments[0] in TARGETS:
        fuzz(arguments[0], arguments[1:])
    FINDINGS.mkdir(parents=True, exist_ok=True)
    options = [f"-max_total_time={int(*arguments or [180]) // len(TARGETS)}", "-print_final_stats=1"]
    for target in TARGETS:
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            environment = os.environ | {"TMPDIR": folder, "TIERCTL_SMART": "off"}
            if subprocess.call([sys.executable, "-m", "fuzz", target, *options], env=environment):
                sys.exit(f"the target {target} has failed; its input is in {FINDINGS}")


main(sys.argv[1:])
