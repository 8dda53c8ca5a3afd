"""Runs the benchmarks, and prints their tables as Markdown."""

import argparse
import platform
import tempfile
import time
from importlib import import_module
from pathlib import Path

from benchmarks.harness import Bench, Report, Table, describe_processor

NAMES = (
    "save", "load", "first_save", "small", "scaling", "drain", "overhead", "planning", "training", "release",
    "archive", "compression", "incremental", "sharded", "crowd", "dcp", "sources", "trainer", "lightning_",
    "simulation", "restarts", "s3_requests",
)  # fmt: skip
FRAMEWORKS = tuple(
    f"frameworks.{name}" for name in ("accelerate", "deepspeed", "lightning", "megatron", "torchtitan")
)
"""Each of these needs its framework's environment, which `make bench-frameworks` provides."""


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(NAMES)}; default: all")
    parser.add_argument("--rounds", type=int, default=5, help="each figure is a median; default: 5")
    parser.add_argument("--disk", type=Path, default=Path("build/bench"), help="a folder on the disk to test")
    parser.add_argument("--chart", type=Path, help="draw the times into this file")
    arguments = parser.parse_args()
    if unknown := {*arguments.names} - {*NAMES, *FRAMEWORKS}:
        parser.error(f"there is no benchmark {min(unknown)}")
    arguments.disk.mkdir(parents=True, exist_ok=True)

    print(describe_machine(), flush=True)
    reports: dict[str, Report] = {}
    for name in arguments.names or NAMES:
        began = time.monotonic()
        with (
            tempfile.TemporaryDirectory(dir=arguments.disk.resolve()) as disk,
            tempfile.TemporaryDirectory(prefix="tierctl-bench-", dir="/dev/shm") as memory,
        ):
            bench = Bench(Path(disk), Path(memory), arguments.rounds)
            reports[name] = import_module(f"benchmarks.{name}").run(bench)
        print(f"\n## {name} ({time.monotonic() - began:.0f} s)\n\n{reports[name].table}", flush=True)

    targets = [target.row() for report in reports.values() for target in report.targets]
    print(f"\n## targets\n\n{Table(['', 'measured', 'target', 'met'], targets)}")
    if arguments.chart:
        import_module("benchmarks.chart").draw(reports, arguments.chart)


def describe_machine() -> str:
    import torch

    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    return f"{describe_processor()}, {gpu}, Python {platform.python_version()}, torch {torch.__version__}"


if __name__ == "__main__":
    main()
