"""Matches saved state with an adapter, which first sees an outline of that state."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from tierctl.engine.state.flatten.state_adapters import StateAdapter
from tierctl.engine.state.flatten.tree import (
    MAPPINGS,
    OBJECTS,
    SEQUENCES,
    TENSORS,
    Node,
    is_by_key,
    is_plain,
    join,
    state_of,
    tag_of,
)
from tierctl.engine.state.restore.base_matcher import BaseMatcher
from tierctl.engine.state.restore.context import IN_ADAPTER, Build
from tierctl.engine.state.restore.mismatches import as_mismatch, skippable
from tierctl.errors import Corrupt, Error, Mismatch, Unsupported


def match_adapter(matcher: BaseMatcher, node: Node, adapter: StateAdapter, live: Any, path: str) -> Build:
    """Returns a build that loads the saved state into `adapter`. `live` is the value that it stands for."""
    saved = _outline(matcher, node, path)
    if not isinstance(saved, dict):
        raise skippable(f"{path} is a {type(live).__name__} here, but not in the checkpoint", path)
    with matcher.inside(path, adapter):
        state = matcher.attempt(path, lambda: _match_template(matcher, node, adapter, saved, path))

    def build() -> Any:
        filled = state()
        with as_mismatch(f"{path} refused its saved state"), _for_training():
            replacement = adapter.load_state_dict(filled)
        return live if replacement is None else replacement

    return build


def _match_template(
    matcher: BaseMatcher, node: Node, adapter: StateAdapter, saved: dict[str, Any], path: str
) -> Build:
    try:
        with _for_training():
            template = adapter.template(saved, lambda inner: matcher.selection.would_touch(join(path, inner)))
    except Corrupt:
        raise
    except Exception as error:
        why = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        kind = Unsupported if isinstance(error, Unsupported) else Mismatch
        raise kind(f"{path} cannot be restored: {why}") from error
    matcher.names.add_template(path, template)
    matcher.targets.holders.append((path, adapter))
    return matcher.match(state_of(node), template, path, IN_ADAPTER)


@contextmanager
def _for_training() -> Iterator[None]:
    """Leaves inference mode, since training could not write to the tensors that an adapter creates in it."""
    has_gradients = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(has_gradients):
        yield


def _outline(matcher: BaseMatcher, root: Node, path: str) -> Any:
    """Returns a node's plain data, with meta tensors for tensors, and None for what else needs a read."""

    @cache
    def meta(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    def walk(node: Node) -> Any:
        tag = tag_of(node)
        if tag in TENSORS:
            return meta(matcher.table[node[1]].shape, matcher.table[node[1]].dtype)
        if tag in MAPPINGS:
            return {key: walk(item) for key, item in matcher.entries(node).items()}
        if tag in SEQUENCES:
            return (list if tag == "list" else tuple)(map(walk, node[1]))
        if tag in OBJECTS or is_by_key(node):
            return walk(node[1] if tag in OBJECTS else node[2])
        try:
            return matcher.plain(node, path) if is_plain(node) else None
        except Mismatch:  # Its type is unknown here. The matching reports that, unless it is skipped.
            return None

    return walk(root)
