"""tierctl export"""

from pathlib import Path
from typing import Annotated, Any

import typer

from tierctl.engine.distributed.group import RankGroup
from tierctl.engine.load.candidates import LoadOptions
from tierctl.engine.load.loader import Target, load
from tierctl.engine.operations.export.destination import require_no_export
from tierctl.engine.operations.export.request import SHARD_SIZE, Format, Request, parse_dtype
from tierctl.engine.storage.reader import Reader
from tierctl.engine.storage.thaw import once_thawed, warn_if_frozen
from tierctl.errors import UsageError
from tierctl.policies.config.units import format_size, parse_size
from tierctl.policies.planning.lineage import LATEST
from tierctl.tools import options, progress, render

_UNKNOWN = dict.fromkeys(("tensors", "bytes", "files", "left_out"))


def command(
    context: typer.Context,
    folder: Annotated[Path, options.folder("--to", "A folder without an earlier export.")],
    checkpoint: options.Checkpoint = LATEST,
    key: Annotated[
        str | None,
        typer.Option(metavar="PATH", help='Such as app.model. Default: "model"; for dcp, the whole state.'),
    ] = None,
    dtype: Annotated[
        str | None, typer.Option(metavar="D", help="Cast floating tensors to bf16, fp16, fp32, ...")
    ] = None,
    format: Annotated[
        Format, typer.Option(case_sensitive=False, help="dcp is torch.distributed.checkpoint's.")
    ] = Format.safetensors,
    max_shard_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Split safetensors above this. Default: 5GB.")
    ] = None,
    skip: Annotated[list[str] | None, typer.Option(metavar="PATH", help="Leave it out. Repeatable.")] = None,
    rank: Annotated[
        int | None, options.whole("--rank", least=0, help="Where the ranks differed, take this one's values.")
    ] = None,
    strip: Annotated[
        bool | None,
        typer.Option(
            "--strip-prefixes/--keep-prefixes",
            help="Those of DDP, torch.compile and activation checkpointing. Default: strip; for dcp, keep.",
            show_default=False,
        ),
    ] = None,
    source: options.From = None,
    wait: options.Wait = False,
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    """Write one key of a checkpoint as whole tensors, for other tools.

    With a config beside the safetensors files, from_pretrained loads them. If "latest" cannot be
    read at all, an older checkpoint is used, with a warning.
    """
    is_dcp = format is Format.dcp
    request = Request(
        format=format,
        key=key or ("" if is_dcp else "model"),
        dtype=None if dtype is None else parse_dtype(dtype),
        shard_size=_shard_size(max_shard_size, format),
        skip=tuple(skip or ()),
        rank=rank,
        strips_prefixes=not is_dcp if strip is None else strip,
    )
    if key == "" or "" in request.skip:
        raise UsageError("--key and --skip take a path, such as model or app.model")
    run = options.run_of(context)
    require_no_export(folder)
    with progress.meter() as meter:

        def use(reader: Reader) -> dict[str, Any]:
            from tierctl.engine.operations.export.plan import plan_export  # It imports torch.

            needs_thaw = dry_run and warn_if_frozen(reader.checkpoint, reader.tiers, run.list_tiers())
            if needs_thaw and reader.checkpoint.kind == "files":  # To read its headers would thaw it.
                return _UNKNOWN | {"needs_thaw": True}
            export = plan_export(reader, request)
            if not dry_run:
                export.write(folder, meter)
            facts = {"tensors": len(export.items), "bytes": export.size, "files": export.files}
            return facts | {"left_out": export.left_out, "needs_thaw": needs_thaw}

        choices = LoadOptions(tier=source, prefers_thaw=True)
        result = once_thawed(lambda: load(run, RankGroup(), checkpoint, Target(use), choices), wait=wait)
    result.log_warnings()
    facts, found = result.value, result.restored
    if as_json:
        asked = {
            "key": request.key or None,
            "format": format.value,
            "dtype": request.dtype,
            "to": str(folder),
        }
        render.as_json(
            {"id": found.id, "step": found.step, "tier": found.tier, **asked, "dry_run": dry_run, **facts}
        )
        return
    verb, what = "would export" if dry_run else "exported", f"{request.key} of " if request.key else ""
    render.line(f"{verb} {what}{found.id} from {found.tier} to {folder}{_amounts(facts)}")


def _shard_size(text: str | None, format: Format) -> int:
    if text is not None and format is Format.dcp:
        raise UsageError("--max-shard-size is for safetensors; leave it out with --format dcp")
    return SHARD_SIZE if text is None else options.parsed("--max-shard-size", text, parse_size)


def _amounts(facts: dict[str, Any]) -> str:
    if facts["files"] is None:
        return ""
    tensors, files = render.count(facts["tensors"], "tensor"), render.count(len(facts["files"]), "file")
    return f" ({tensors}, {format_size(facts['bytes'])}, {files})"
