"""What the server of `support.forking` imports."""

import gc
from functools import cache
from importlib import import_module

import botocore.session

from tierctl.policies.config.load import load_policy
from tierctl.tools.cli import build

for name in (
    "support.parallel",
    "support.ranks",
    "tierctl.engine.api.checkpointer",
    "tierctl.tiers.drivers.s3",
):
    import_module(name)
build()
load_policy({"run": "run", "tiers": [{"name": "disk", "driver": "local", "path": "/"}]})
# Otherwise each command would spend most of its time on parsing botocore's description of S3.
botocore.session.create_loader = cache(botocore.session.create_loader)
botocore.session.Session().create_client(
    "s3", "us-east-1", endpoint_url="http://127.0.0.1:1", aws_access_key_id="-", aws_secret_access_key="-"
)
gc.freeze()
