"""The command `tierctl export`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tierctl.engine.load.weights import weights_filter
from tierctl.engine.operations.export.destination import require_no_export
from tierctl.engine.operations.export.request import SHARD_SIZE, Format, Request, parse_dtype
from tierctl.engine.operations.extract import read_checkpoint
from tierctl.engine.storage.reader import Reader
from tierctl.engine.storage.thaw import warn_if_frozen
from tierctl.errors import UsageError
from tierctl.policies.config.units import format_size, parse_size
from tierctl.policies.planning.lineage import LATEST
from tierctl.tools import options, progress, render

_KEY = 'The part of the state to export, such as app.model. Default: "model"; for dcp, the whole state.'
_FORMAT = "dcp is the format of torch.distributed.checkpoint."
_SHARDS = "Split safetensors files at this size. Default: 5GB."
_TENSORS_ONLY = "Write no config or tokenizer, and a PEFT model's tensors under their saved names."
_PREFIXES = "Name prefixes from DDP, torch.compile and activation checkpointing. Default: strip; dcp: keep."


def command(
    ctx: typer.Context,
    folder: Annotated[Path, options.folder("--to", "A folder that holds no earlier export.")],
    checkpoint: options.Checkpoint = LATEST,
    key: Annotated[str | None, typer.Option(metavar="PATH", help=_KEY)] = None,
    dtype: Annotated[str | None, typer.Option(metavar="D", help="Cast floats to bf16, fp16, ...")] = None,
    format: Annotated[Format, typer.Option(case_sensitive=False, help=_FORMAT)] = Format.safetensors,
    shard_size: Annotated[int | None, options.typed("SIZE", parse_size, "--max-shard-size", _SHARDS)] = None,
    skip: Annotated[list[str] | None, typer.Option(metavar="PATH", help="Omit PATH. Repeatable.")] = None,
    rank: Annotated[int | None, options.non_negative("--rank", "Where ranks differ, use this one.")] = None,
    strip: Annotated[
        bool | None, typer.Option("--strip-prefixes/--keep-prefixes", help=_PREFIXES, show_default=False)
    ] = None,
    tensors_only: Annotated[bool, typer.Option("--tensors-only", help=_TENSORS_ONLY)] = False,
    source: options.From = None,
    wait: options.Wait = False,
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    """Write a checkpoint as whole tensors, for other tools.

    A transformers or PEFT model gets its config and tokenizer, so that from_pretrained opens the folder. If
    "latest" cannot be read at all, an older checkpoint is used, with a warning.

    Examples:
      tierctl export --dtype bf16 --to model
      tierctl export 500 --format dcp --to step-500
    """
    is_dcp = format is Format.dcp
    if is_dcp and shard_size is not None:
        raise UsageError("--max-shard-size is for safetensors; leave it out with --format dcp")
    request = Request(
        format=format,
        key=key or ("" if is_dcp else "model"),
        dtype=None if dtype is None else parse_dtype(dtype),
        shard_size=shard_size or SHARD_SIZE,
        skip=tuple(skip or ()),
        rank=rank,
        strips_prefixes=not is_dcp if strip is None else strip,
        tensors_only=tensors_only or is_dcp or strip is False,
    )
    if key == "" or "" in request.skip:
        raise UsageError("--key and --skip take a path, such as model or app.model")
    run = options.run_of(ctx)
    require_no_export(folder)

    def write(reader: Reader) -> dict[str, Any]:
        from tierctl.engine.operations.export.plan import plan_export  # It imports torch.

        needs_thaw = dry_run and warn_if_frozen(reader.checkpoint, reader.tiers, run.list_tiers())
        if needs_thaw and reader.checkpoint.kind == "files":  # Reading its headers would start a thaw.
            return {"tensors": None, "bytes": None, "files": None, "left_out": None, "needs_thaw": True}
        export = plan_export(reader, request)
        files = export.files if dry_run else export.write(folder, meter)
        amounts = {"tensors": len(export.items), "bytes": export.size, "files": files}
        return amounts | {"left_out": export.left_out, "needs_thaw": needs_thaw}

    # Without a "model" in the state, that key means the weights of a framework's object.
    weights = weights_filter([] if request.key == "model" else [request.key]) if request.key else None
    with progress.meter() as meter:
        restored, result = read_checkpoint(
            run, checkpoint, source, write, wait=wait, dry_run=dry_run, weights=weights
        )
    if as_json:
        origin = {"id": restored.id, "step": restored.step, "tier": restored.tier}
        target = {
            "key": request.key or None,
            "format": format.value,
            "dtype": request.dtype,
            "to": str(folder),
        }
        render.as_json({**origin, **target, "dry_run": dry_run, **result})
    else:
        verb = "would export" if dry_run else "exported"
        subject = f"{request.key} of {restored.id}" if request.key else restored.id
        render.line(f"{verb} {subject} from {restored.tier} to {folder}{_amounts(result)}")


def _amounts(result: dict[str, Any]) -> str:
    if result["files"] is None:
        return ""
    tensors, files = render.count(result["tensors"], "tensor"), render.count(len(result["files"]), "file")
    return f" ({tensors}, {format_size(result['bytes'])}, {files})"
