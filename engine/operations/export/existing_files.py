"""Adds a model's config and tokenizer to a folder that may already have such files.

The user's own are kept. Those that an earlier export wrote describe other weights, and are replaced. To tell
them apart, an export lists its files with their hashes in a hidden file.
"""

import hashlib
import json
import os
from collections.abc import Collection
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from tierctl.engine.operations.export.destination import require_no_export, synced
from tierctl.engine.operations.export.model_files import ModelFiles
from tierctl.errors import UsageError
from tierctl.tiers.util.log import log

LISTING = ".tierctl-export.json"


def add_model_files(model: ModelFiles, folder: Path, staging: Path) -> list[str]:
    """Writes the files into `staging`, removes an earlier export's from `folder`, and returns their names."""
    if not (model.configs or model.tokenizer):
        return []
    earlier = _unchanged_since_export(folder)
    tokenizer = {name: read for name, read in model.tokenizer.items() if name not in model.configs}
    added: dict[str, bytes] = {}
    kept: dict[str, str] = {}
    for group in (*({name: read} for name, read in model.configs.items()), tokenizer):
        files = {name: read() for name, read in group.items()}
        if _has_users_own(folder, files, earlier):
            kept |= {name: earlier[name] for name in files if name in earlier}
        else:
            added |= {n: data for n, data in files.items() if n in earlier or not os.path.lexists(folder / n)}
    hashes = kept | {name: _hash(data) for name, data in added.items()}
    for name, data in (added | {LISTING: json.dumps(hashes, indent=2).encode()}).items():
        with synced(staging / name) as file:
            file.write(data)
    require_no_export(folder)
    for name in (*(earlier.keys() - kept.keys()), LISTING):
        (folder / name).unlink(missing_ok=True)
    return list(added)


def _has_users_own(folder: Path, files: dict[str, bytes], earlier: Collection[str]) -> bool:
    """Whether the user has put other content under one of these names. Two sets must not be mixed."""
    for name, data in files.items():
        path = folder / name
        is_users = name not in earlier and os.path.lexists(path)
        if is_users and not (path.is_file() and path.read_bytes() == data):
            problem = "%s differs from the checkpoint's and is kept, so the export leaves out %s"
            log.warning(problem, path, ", ".join(files))
            return True
    return False


def _unchanged_since_export(folder: Path) -> dict[str, str]:
    """The hashes of the files that an earlier export wrote, and that nobody has changed."""
    try:
        listed = TypeAdapter(dict[str, str]).validate_json((folder / LISTING).read_bytes())
    except FileNotFoundError:
        return {}
    except ValidationError:
        raise UsageError(f"{folder / LISTING} is damaged; name another folder, or empty this one") from None
    root = folder.resolve()
    return {
        name: digest
        for name, digest in listed.items()
        if (path := root / name).is_file()
        and root in path.parents
        and path.resolve() == path  # A link or ".." could lead out of the folder.
        and _hash(path.read_bytes()) == digest
    }


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
