"""What the server of `support.forking` imports."""

import gc
from importlib import import_module

from tierctl.policies.load import load_policy
from tierctl.tools.cli import build

for name in ("support.parallel", "support.ranks", "tierctl.engine.checkpointer", "tierctl.tiers.drivers.s3"):
    import_module(name)
build()
load_policy({"run": "run", "tiers": [{"name": "disk", "driver": "local", "path": "/"}]})
gc.freeze()
