"""Runs a temporary MinIO server on loopback for a benchmark."""

import os
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import boto3
from botocore.exceptions import BotoCoreError, ClientError

BUCKET = "bench"
_KEY, _SECRET = "tierctl-bench", "tierctl-bench-secret"


def program(name: str) -> str:
    if found := shutil.which(name):
        return found
    raise SystemExit(f'this benchmark needs {name} on the PATH; "make bench" installs it with micromamba')


def _free_address() -> str:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


@contextmanager
def serving(folder: Path) -> Iterator[str]:
    """Starts MinIO and yields its endpoint. Replaces this process's AWS variables with the server's keys."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(
        AWS_ACCESS_KEY_ID=_KEY,
        AWS_SECRET_ACCESS_KEY=_SECRET,
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
    )
    address = _free_address()
    settings = {
        "MINIO_ROOT_USER": _KEY,
        "MINIO_ROOT_PASSWORD": _SECRET,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }
    command = [
        program("minio"),
        "server",
        "--quiet",
        "--address",
        address,
        "--console-address",
        _free_address(),
        str(folder),
    ]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, env=os.environ | settings, stdout=quiet, stderr=quiet) as server:
        try:
            _create_bucket(f"http://{address}")
            yield f"http://{address}"
        finally:
            server.kill()


def _create_bucket(endpoint: str) -> None:
    client = boto3.client("s3", endpoint_url=endpoint)
    for _ in range(100):
        with suppress(BotoCoreError, ClientError):
            client.create_bucket(Bucket=BUCKET)
            return
        time.sleep(0.2)
    raise SystemExit("MinIO did not start")
