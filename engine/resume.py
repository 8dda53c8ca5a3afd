"""Names that have moved."""

from tierctl.engine.loader import Restored
from tierctl.engine.run import Run
from tierctl.engine.standalone import load
from tierctl.policies.lineage import is_latest

is_new_run = Run.is_new

__all__ = ["Restored", "is_latest", "is_new_run", "load"]
