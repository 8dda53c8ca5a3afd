"""The imports of the server from which movers and commands fork: all that they need, without torch."""

import gc
from importlib import import_module

from support.s3 import cache_service_descriptions
from tierctl.policies.config.load import load_policy
from tierctl.tools.cli import build

for name in ("encodings.idna", "support.faulty", "tierctl.engine.mover.daemon"):
    import_module(name)
build()
load_policy({"run": "run", "tiers": [{"name": "disk", "driver": "local", "path": "/"}]})
cache_service_descriptions()
gc.freeze()
