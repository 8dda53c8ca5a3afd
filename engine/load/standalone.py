"""`tierctl.load`, which reads a checkpoint into a new tree, without a Checkpointer."""

from typing import Any

from tierctl.engine.distributed.group import RankGroup
from tierctl.engine.load import loader
from tierctl.engine.load.candidates import NewRun
from tierctl.engine.load.weights import weights_filter
from tierctl.engine.state.flatten.selection import Selection, listed
from tierctl.engine.state.restore.restore import load_tree
from tierctl.engine.state.shards.process_group import is_first_process
from tierctl.engine.storage.locate import open_source
from tierctl.engine.storage.reader import Reader
from tierctl.errors import NotFound
from tierctl.policies.config.load import PolicySource
from tierctl.policies.planning.lineage import LATEST, Name


def load(
    policy: PolicySource,
    checkpoint: Name = LATEST,
    keys: str | list[str] | None = None,
    rank: int | None = None,
) -> Any:
    """Reads a checkpoint, and returns the saved state on the CPU. It needs no model to fill.

    Objects come back as their state dicts, and sharded tensors come back whole. A value whose type this
    process has not registered comes back as the plain data that was saved for it. Under torch.distributed,
    each process that calls it reads on its own.

    Args:
        policy: A policy as for `Checkpointer`, a run's folder or URL, or one checkpoint's folder.
        checkpoint: "latest", a step, an id or a pin's label. If "latest" cannot be read from any tier, an
            older checkpoint is used, with a warning.
        keys: The paths to read, such as "model" or ["model.head", "optim"]. The default is all. They are
            required for a checkpoint of which only the weights are left.
        rank: The rank whose values to take, where they differed between the ranks that saved.

    Raises:
        NotFound: The run has no such checkpoint.
        Corrupt, TierError: The checkpoint cannot be read.
    """
    result = read_tree(policy, checkpoint, keys, rank)
    if is_first_process():
        result.log_restore()
    return result.value


def read_tree(
    policy: PolicySource, checkpoint: Name, keys: str | list[str] | None, rank: int | None = None
) -> loader.LoadResult[Any]:
    """Like `load`, but logs only warnings. It is for lookups, which must not be logged as restores."""
    only = None if keys is None else listed(keys)

    def read(reader: Reader) -> Any:
        weights = reader.checkpoint.weights
        if only is None and weights and reader.checkpoint.is_weights_only:  # `policy` is the weights' folder.
            return load_tree(reader, Selection(weights.paths), rank)
        return load_tree(reader, Selection(only), rank)

    target = loader.Target(read, weights=weights_filter(only))
    try:
        result = loader.load(open_source(policy), RankGroup(), checkpoint, target)
    except NewRun as error:
        raise NotFound(str(error)) from None
    result.log_warnings()
    return result
