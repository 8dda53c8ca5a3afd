"""`tierctl.load`: reads a checkpoint into a new tree, without a Checkpointer."""

from typing import Any

from tierctl.engine.distributed.group import RankGroup
from tierctl.engine.load import loader
from tierctl.engine.load.candidates import NewRun
from tierctl.engine.storage.locate import open_source
from tierctl.errors import NotFound
from tierctl.policies.config.load import PolicySource
from tierctl.policies.planning.lineage import LATEST, Name


def load(
    policy: PolicySource,
    checkpoint: Name = LATEST,
    keys: str | list[str] | None = None,
    rank: int | None = None,
) -> Any:
    """The saved tree, on the CPU. Objects come back as their state dicts.

    `policy` may also be a run's folder or URL, or one checkpoint's folder. `keys` are the paths to
    read, such as "model" or "model.head". Sharded tensors come back whole; of the values that differed
    between ranks, those of `rank`.
    """
    from tierctl.engine.state.flatten.selection import Selection
    from tierctl.engine.state.restore.restore import load_tree

    target = loader.Target(lambda reader: load_tree(reader, Selection(only=keys), rank))
    try:
        result = loader.load(open_source(policy), RankGroup(), checkpoint, target)
    except NewRun as error:
        raise NotFound(str(error)) from None
    result.log_warnings()
    return result.value
