"""An S3 server on loopback: MinIO where TIERCTL_TEST_MINIO names its binary, or else moto's."""

import os
import secrets
import socket
import subprocess
import sys
from functools import cache

import boto3
import botocore.session
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from support import forking
from support.waiting import wait_for
from tierctl.tiers.blocks import Block, block_ranges
from tierctl.tiers.driver import Stream
from tierctl.tiers.drivers.s3 import S3Driver, S3Options

MINIO = os.environ.get("TIERCTL_TEST_MINIO")
KEY, SECRET = "tierctl-test", "tierctl-test-secret"
ENVIRONMENT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}


@cache
def cache_service_descriptions():
    """Makes all boto3 sessions of this process and its forks share one parsed description of S3.

    Parsing it takes most of the time of a command or a mover that has an S3 tier.
    """
    botocore.session.create_loader = cache(botocore.session.create_loader)
    boto3.Session().client(
        "s3", "us-east-1", endpoint_url="http://127.0.0.1:1", aws_access_key_id="-", aws_secret_access_key="-"
    )


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class S3Server:
    """A running server, with a boto3 `client` for it."""

    def __init__(self, folder, minio=MINIO):
        port = free_port()
        self.endpoint = f"http://127.0.0.1:{port}"
        if minio:
            consoles = ["--console-address", f"127.0.0.1:{free_port()}"]
            command = [minio, "server", "--quiet", "--address", f"127.0.0.1:{port}", *consoles, str(folder)]
        else:
            command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
        environment = os.environ | {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, forking.MARKER: ""}
        environment |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._process = forking.Popen(command, env=environment, **quiet)
        config = Config(retries={"total_max_attempts": 1})
        self.client = boto3.client("s3", endpoint_url=self.endpoint, config=config)
        try:
            wait_for(self._answers, "the S3 server to start")
        except BaseException:
            self.stop()
            raise

    def tier(self, **settings):
        """Creates a bucket, and returns the settings of a tier in it."""
        bucket = f"bucket-{secrets.token_hex(4)}"
        self.client.create_bucket(Bucket=bucket)
        return {"driver": "s3", "path": f"s3://{bucket}/ckpt", "endpoint_url": self.endpoint, **settings}

    def keys(self, tier):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=bucket_of(tier))
        return [item["Key"] for page in pages for item in page.get("Contents", ())]

    def uploads(self, path):
        """Returns the keys of the unfinished uploads in that path's bucket."""

        def keys(**prefix):
            found = self.client.list_multipart_uploads(Bucket=bucket_of({"path": path}), **prefix)
            return [upload["Key"] for upload in found.get("Uploads", ())]

        # Asked for no key, MinIO lists those of all its buckets.
        return [key for key in sorted(set(keys())) for found in keys(Prefix=key) if found == key]

    def driver(self, proxy, **options):
        """Returns a driver for a new bucket, which talks to it through the proxy."""
        return S3Driver(self.tier()["path"], S3Options(endpoint_url=proxy.endpoint, **options))

    def stop(self):
        self._process.kill()
        self._process.wait()

    def _answers(self):
        assert self._process.poll() is None, "the S3 server ended"
        try:
            return self.client.list_buckets()
        except (BotoCoreError, ClientError):
            return None


def bucket_of(tier):
    return tier["path"].split("/")[2]


def stream_of(data):
    view = memoryview(data)
    return Stream([Block.of(view[at : at + size]) for at, size in block_ranges(0, len(data))], len(data))


def read(driver, name, size=100, offset=0):
    buffer = memoryview(bytearray(size))
    return bytes(buffer[: driver.read(name, offset, buffer)])
