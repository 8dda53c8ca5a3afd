"""Checks tierctl on this machine's GPU with the torch that is installed, and writes one report."""

import argparse
import os
import tempfile
from pathlib import Path

from benchmarks.gpu_check import report
from benchmarks.gpu_check.settings import ROOT, Settings
from benchmarks.gpu_check.stages import Stage, run_stages

TOTAL_SECONDS = 465
"""Eight minutes, minus the time to end a stage and delete its files."""
STAGES = (
    Stage("machine", f"{__package__}.setup:describe_machine", 60, is_setup=True),
    Stage("installation", f"{__package__}.setup:install", 240, is_setup=True),
    Stage("FSDP2 save and resume", f"{__package__}.resume:check_resume", 50),
    Stage("gpu tests", f"{__package__}.suite:run_tests", 100),
    Stage("bare copy", f"{__package__}.timings:time_bare_copy", 30),
    Stage("pinning, eager saves and restore", f"{__package__}.timings:time_eager", 55),
    Stage("lazy saves", f"{__package__}.timings:time_lazy", 40),
    Stage("drain, and restore from disk", f"{__package__}.timings:time_drain_and_restore", 80),
    Stage("dcp.async_save", f"{__package__}.timings:time_dcp", 70),
    Stage("torch.save", f"{__package__}.timings:time_torch_save", 35),
    Stage("cuFile", f"{__package__}.cufile:time_cufile", 50),
)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    add, build = parser.add_argument, ROOT / "build"
    add("--rehearse", action="store_true", help="run on the CPU at a small size")
    add("--gigabytes", type=float, help="the least size of the state; default: 10")
    add("--output", type=Path, default=build / "gpu-check", help="the folder for report.md and the logs")
    add("--wheels", type=Path, default=build / "wheels", help="if this folder exists, no index is asked")
    add("--memory", type=Path, default=Path("/dev/shm"), help="a tmpfs with room for 2.5 states")
    add("--disk", type=Path, default=build, help="a folder on the disk to test, with room for 2 states")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    if arguments.rehearse:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    for folder in (arguments.output, arguments.disk):
        folder.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(prefix="tierctl-gpu-check-", dir=arguments.memory.resolve()) as memory,
        tempfile.TemporaryDirectory(prefix="tierctl-gpu-check-", dir=arguments.disk.resolve()) as disk,
    ):
        settings = Settings(
            rehearsal=arguments.rehearse,
            gigabytes=arguments.gigabytes or (0.02 if arguments.rehearse else 10),
            output=arguments.output.resolve(),
            wheels=arguments.wheels.resolve() if arguments.wheels.is_dir() else None,
            memory=Path(memory),
            disk=Path(disk),
        )
        settings.results_file.write_text("")
        outcomes, file = [], settings.output / "report.md"
        for outcome in run_stages(STAGES, settings, TOTAL_SECONDS):
            print(
                f"{outcome.stage.title}: {outcome.failure or 'passed'} ({outcome.seconds:.0f} s)", flush=True
            )
            outcomes.append(outcome)
            file.write_text(report.render(settings, outcomes, STAGES), encoding="utf-8")
    print(f"\n{file.read_text(encoding='utf-8')}\nThis report is {file}.")
    raise SystemExit(1 if report.problems(settings, outcomes) else 0)


if __name__ == "__main__":
    main()
