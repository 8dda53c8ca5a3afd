"""Says in words what each fsync of a trace is for."""

import re

from faults.powercut.disk import NameChange, Write
from faults.powercut.replay import Step

_KINDS = {
    r"\.tmp$": "a temporary file",
    r"/step-00000000-g0\.": "scratch",
    r"/leases/": "a lease",
    r"/journal/": "a journal page",
    r"/marks/": "a mark",
    r"/policy\.yaml$": "the policy",
    r"/manifest\.json$": "a manifest",
    r"/part-\d+\.json$": "a record",
    r"": "data",
}


def purposes(steps, index):
    """Names the changes that the fsync at `index` makes durable: "bytes", "the name of a mark"..."""
    sync = steps[index]
    earlier = [
        step
        for step in steps[:index]
        if isinstance(step, Step) and (step.disk, step.change.node) == (sync.disk, sync.change.node)
    ]
    durable = max((step.change.count for step in earlier if step.verb == "fsync"), default=0)
    covered = [step for step in earlier if isinstance(step.change, NameChange | Write)][
        durable : sync.change.count
    ]
    found = {_purpose(step) for step in covered if step.verb != "create"}
    return found or {"nothing new" if sync.change.node.is_folder else "an empty file"}


def _purpose(step):
    if step.verb == "write":
        return "bytes"
    is_folder = step.verb in ("mkdir", "rmdir")
    kind = (
        "a folder" if is_folder else next(k for pattern, k in _KINDS.items() if re.search(pattern, step.path))
    )
    return f"the {'removal' if step.verb in ('unlink', 'rmdir') else 'name'} of {kind}"
