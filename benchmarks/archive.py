"""Times 1 GiB to MinIO and back, and measures the peak memory of `tierctl archive` for 1 GB and 10 GB."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import boto3
import s3fs
import yaml

from benchmarks import minio
from benchmarks.harness import Bench, Figures, Report, Table, Target, back_free_memory, interleave, ms
from benchmarks.minio import BUCKET
from tierctl.engine.mover.executor import no_meter
from tierctl.engine.operations.extract import extract
from tierctl.engine.storage.locate import open_run
from tierctl.engine.storage.reader import Reader
from tierctl.engine.storage.transfer import RateLimiter, transfer

_BOTO3, _OURS = "boto3 upload_file, download_file", "tierctl, verified"
_PEAK = """
import atexit, sys
atexit.register(lambda: print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]))
from tierctl.tools.cli import main
main()
"""


def _imported(bench: Bench, name: str, size: int, archive: dict[str, Any]) -> Path:
    """Creates a run whose only checkpoint is one file of `size` bytes, and returns its policy's path."""
    folder, piece = bench.disk / f"{name}-checkpoint-1", os.urandom(1 << 24)
    folder.mkdir()
    with open(folder / "weights", "wb") as file:
        for start in range(0, size, len(piece)):
            file.write(piece[: size - start])
    tiers = [{"name": "disk", "driver": "shared", "path": str(bench.disk)}, archive]
    policy = bench.disk / f"{name}.yaml"
    policy.write_text(yaml.safe_dump({"run": name, "tiers": tiers}))
    command = [sys.executable, "-m", "tierctl", "-c", str(policy), "import", str(folder), "--settle", "0"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    shutil.rmtree(folder)
    return policy


def _there_and_back(
    bench: Bench, up: Callable[[], object], down: Callable[[Path], object], clear: Callable[[], object]
) -> Figures:
    began = perf_counter()
    up()
    uploading = perf_counter() - began
    back_free_memory(3 << 29)
    began = perf_counter()
    down(target := bench.memory / "back")
    downloading = perf_counter() - began
    shutil.rmtree(target) if target.is_dir() else target.unlink()
    clear()
    return uploading, downloading


def _transfers(bench: Bench, endpoint: str, archive: dict[str, Any]) -> dict[str, Figures]:
    run = open_run(_imported(bench, "speed", 1 << 30, archive))
    (checkpoint,), (disk, store) = run.list_tiers().checkpoints.values(), run.tiers.values()
    file = disk.locate(f"{checkpoint.id}/files/weights")

    def send() -> None:
        with Reader(checkpoint, [disk]) as reader:
            transfer(reader, store, RateLimiter(), read_back=True)

    def fetch(folder: Path) -> None:
        with Reader(checkpoint, [store]) as reader:
            extract(reader, folder, no_meter)

    def rclone(source: object, target: object) -> None:
        remote = [
            "--s3-provider",
            "Minio",
            "--s3-endpoint",
            endpoint,
            "--s3-env-auth",
            "--config",
            os.devnull,
        ]
        subprocess.run([minio.program("rclone"), "copyto", str(source), str(target), *remote], check=True)

    client, files = boto3.client("s3", endpoint_url=endpoint), s3fs.S3FileSystem(endpoint_url=endpoint)
    clear, key = partial(client.delete_object, Bucket=BUCKET, Key="peer"), f"{BUCKET}/peer"
    ways = {
        _BOTO3: (
            partial(client.upload_file, file, BUCKET, "peer"),
            lambda to: client.download_file(BUCKET, "peer", str(to)),
            clear,
        ),
        "s3fs": (partial(files.put_file, file, key), lambda to: files.get_file(key, str(to)), clear),
        "rclone": (partial(rclone, file, f":s3:{key}"), partial(rclone, f":s3:{key}"), clear),
        _OURS: (send, fetch, partial(store.erase, checkpoint.id)),
    }
    trials = {name: partial(_there_and_back, bench, *way) for name, way in ways.items()}
    return interleave(trials, bench.rounds, warm_ups=1)


def _peak_megabytes(bench: Bench, gigabytes: int, archive: dict[str, Any]) -> float:
    policy = _imported(bench, f"peak-{gigabytes}", gigabytes * 10**9, archive)
    command = [sys.executable, "-c", _PEAK, "-c", str(policy), "archive"]
    return int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.split()[-1]) * 1024 / 1e6


def run(bench: Bench) -> Report:
    with minio.serving(bench.disk / "minio") as endpoint:
        archive = {"name": "archive", "driver": "s3", "path": f"s3://{BUCKET}/ckpt", "promote": "nightly"}
        archive["endpoint_url"] = endpoint
        results = _transfers(bench, endpoint, archive)
        small, large = (_peak_megabytes(bench, gigabytes, archive) for gigabytes in (1, 10))
    (up, down), rows = results[_BOTO3], []
    for name, (to, back) in results.items():
        rows.append([name, ms(to), f"{to / up:.2f}", ms(back), f"{back / down:.2f}"])
    targets = [
        Target("to MinIO ÷ upload_file", results[_OURS][0] / up, 0.8),
        Target("from MinIO ÷ download_file", results[_OURS][1] / down, 0.45),
        Target("peak memory while archiving 10 GB", large, 500, " MB"),
        Target("the same ÷ that for 1 GB", large / small, 1.1),
    ]
    table = Table(["", "to MinIO, ms", "÷ boto3", "from MinIO, ms", "÷ boto3"], rows)
    return Report(table, targets)
