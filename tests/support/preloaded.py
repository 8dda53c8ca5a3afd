"""The imports of the server from which ranks and other programs with torch fork."""

import gc
import os
from importlib import import_module

from support.forking import FRAMEWORKS, fork_movers

gc.disable()  # Collections would take a quarter of the time of these imports.
for name in (
    "support.parallel",
    "support.ranks",
    "tierctl.engine.api.checkpointer",
    "torch.distributed.checkpoint",
    *os.environ.get(FRAMEWORKS, "").split(),
    "support.preloaded_core",
):
    import_module(name)
gc.freeze()
gc.enable()
fork_movers()
PARAMETER = import_module("torch").nn.Parameter()
"""Created after the freeze, for the reason that the fixture `_one_parameter` in conftest.py gives."""
