"""Loads one of Lightning's own checkpoints that was imported into the run, with an allow-list."""

import re
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any
from unittest.mock import patch

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import fsdp

from tierctl.engine.distributed.group import RankGroup
from tierctl.engine.integrations.imported import explaining_failure
from tierctl.engine.integrations.restricted_loading import restricted_loading
from tierctl.engine.load import loader
from tierctl.engine.state.restore.mismatches import first_few
from tierctl.engine.state.sources.dcp_folder import METADATA
from tierctl.engine.state.sources.pickles import load_torch, load_torch_file
from tierctl.engine.storage.locate import open_source
from tierctl.engine.storage.output_file import write_file
from tierctl.engine.storage.reader import Reader
from tierctl.errors import Mismatch
from tierctl.policies.config.load import PolicySource
from tierctl.policies.planning.lineage import Name
from tierctl.tiers import layout

_LAST = re.compile(r"last(-v[0-9]+)?\.ckpt")
_OTHER_ENTRIES = "meta.pt"
"""The file of a distributed checkpoint that has everything but the model and the optimizers."""


def resumed_state(folder: Path, step: int) -> dict[str, Any]:
    """Returns the checkpoint in `folder` in the form of a saved state, for a fit that does not shard."""
    with explaining_failure(step, folder):
        checkpoint = _load(folder / _checkpoint_among(_names_in(folder)))
        _require_optimizers(checkpoint)
    return _as_state(checkpoint)


def load_into_shards(trainer: Trainer, folder: Path, step: int) -> dict[str, Any]:
    """Has a sharded strategy fill the model and the optimizers, and returns the rest as a saved state."""
    with explaining_failure(step, folder):
        if (folder / METADATA).exists():
            path = folder
            _require_lightning(load_torch_file(folder / _OTHER_ENTRIES), _OTHER_ENTRIES)
        else:
            path = folder / _checkpoint_among(_names_in(folder))
            checkpoint = _require_lightning(load_torch_file(path), path.name)
            if trainer.state.fn == "fit":
                _require_optimizers(checkpoint)
        strategy = trainer.strategy
        # FSDPStrategy would read a file with an unpickler of its own, which has no allow-list.
        with restricted_loading(path), patch.object(fsdp, "_lazy_load", load_torch_file):
            return _as_state(type(strategy).load_checkpoint(strategy, path, weights_only=True))


def read_import(policy: PolicySource, name: Name) -> dict[str, Any] | None:
    """Reads an imported checkpoint outside a fit. Returns None if it is a saved state."""

    def read(reader: Reader) -> dict[str, Any] | None:
        if reader.checkpoint.kind != "files":
            return None
        files = {f.name.removeprefix(f"{layout.FILES}/"): f for each in reader.records() for f in each.files}
        with tempfile.TemporaryDirectory(prefix="tierctl-") as folder:
            with explaining_failure(reader.checkpoint.step):
                chosen = _checkpoint_among(files)
            write_file(reader, files[chosen], Path(folder, chosen))
            with explaining_failure(reader.checkpoint.step):
                return _load(Path(folder, chosen))

    result = loader.load(open_source(policy), RankGroup(), name, loader.Target(read))
    result.log_warnings()
    return result.value


def _names_in(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def _checkpoint_among(names: Collection[str]) -> str:
    """The only file, or the only .ckpt file, or else the only one from `save_last`."""
    if METADATA in names:
        raise Mismatch("it is a distributed checkpoint, which only the strategy that saved it can load")
    files = sorted(name for name in names if name.endswith(".ckpt") or len(names) == 1)
    if not files:
        raise Mismatch("it has no .ckpt file")
    candidates = [name for name in files if _LAST.fullmatch(name)] or files
    if candidates[1:]:
        raise Mismatch(f"it has {first_few(candidates)}; import only the file from which to resume")
    return candidates[0]


def _load(path: Path) -> dict[str, Any]:
    with open(path, "rb") as file:  # Not mapped, since the folder is about to be removed.
        return _require_lightning(load_torch(file, path.name), path.name)


def _require_lightning(checkpoint: Any, name: str) -> dict[str, Any]:
    if not (isinstance(checkpoint, dict) and "pytorch-lightning_version" in checkpoint):
        raise Mismatch(f"{name} was not saved by Lightning")
    return checkpoint


def _require_optimizers(checkpoint: dict[str, Any]) -> None:
    if "optimizer_states" not in checkpoint:
        raise Mismatch("it was saved with weights_only, and has no optimizer state")


def _as_state(checkpoint: dict[str, Any]) -> dict[str, Any]:
    return {"trainer": checkpoint, "resume": {}}
