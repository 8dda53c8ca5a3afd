"""The setup stages, which describe the machine and install tierctl."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

from benchmarks import overlay
from benchmarks.gpu_check.settings import ROOT, Settings
from benchmarks.harness import describe_processor

TEST_TOOLS = ("psutil", "pytest", "pytest-timeout", "pytest-xdist")


def describe_machine(settings: Settings) -> None:
    import torch

    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    machine = {
        "GPU": "none",
        "processor": f"{describe_processor()}, {memory / 1e9:.0f} GB of memory",
        "memory tier": _describe_folder(settings.memory.parent),
        "disk": _describe_folder(settings.disk.parent),
        "system": f"Linux {platform.release()}, Python {platform.python_version()}",
        "torch": torch.__version__,
        "tierctl": _output_of("git", "-C", ROOT, "describe", "--always", "--dirty"),
    }
    if torch.cuda.is_available():
        gpu = torch.cuda.get_device_properties(0)
        link = _output_of(
            "nvidia-smi",
            "--id=0",
            "--query-gpu=driver_version,pcie.link.gen.max,pcie.link.width.max",
            "--format=csv,noheader",
        )
        machine["GPU"] = f"{gpu.name}, {gpu.total_memory / 1e9:.0f} GB; 1 of {torch.cuda.device_count()}"
        machine["driver, PCIe generation and lanes"] = link
        machine["torch"] += f", CUDA {torch.version.cuda}"
    settings.record("machine", machine)
    if not (settings.rehearsal or torch.cuda.is_available()):
        raise SystemExit("torch finds no GPU; to try the check on the CPU, pass --rehearse")


def install(settings: Settings) -> None:
    overlay.install(settings.environment, ROOT, tools=TEST_TOOLS, wheels=settings.wheels)


def _describe_folder(folder: Path) -> str:
    kind = _output_of("findmnt", "--noheadings", "--first-only", "--output=FSTYPE,SOURCE", "--target", folder)
    return f"{' '.join(dict.fromkeys(kind.split()))}, {shutil.disk_usage(folder).free / 1e9:.0f} GB free"


def _output_of(*command: str | Path) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=5, check=True).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return "unknown"
