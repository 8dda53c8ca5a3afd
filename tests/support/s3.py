"""An S3 server on loopback: MinIO where TIERCTL_TEST_MINIO names its binary, or else moto's."""

import os
import secrets
import socket
import subprocess
import sys

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from support.site import MARKER
from support.waiting import wait_for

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


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class S3Server:
    def __init__(self, folder):
        port = free_port()
        self.endpoint = f"http://127.0.0.1:{port}"
        if MINIO:
            consoles = ["--console-address", f"127.0.0.1:{free_port()}"]
            command = [MINIO, "server", "--quiet", "--address", f"127.0.0.1:{port}", *consoles, str(folder)]
        else:
            command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
        environment = os.environ | {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, MARKER: ""}
        environment |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._process = subprocess.Popen(command, env=environment, **quiet)
        config = Config(retries={"total_max_attempts": 1})
        self.client = boto3.client("s3", endpoint_url=self.endpoint, config=config)
        try:
            wait_for(self._answers, "the S3 server to start")
        except BaseException:
            self.stop()
            raise

    def tier(self, **settings):
        """A new bucket, as the settings of a tier."""
        bucket = f"bucket-{secrets.token_hex(4)}"
        self.client.create_bucket(Bucket=bucket)
        return {"driver": "s3", "path": f"s3://{bucket}/ckpt", "endpoint_url": self.endpoint, **settings}

    def keys(self, tier):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=bucket_of(tier))
        return [item["Key"] for page in pages for item in page.get("Contents", ())]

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
