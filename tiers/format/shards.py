"""The stored form of a `tierctl.Shard`, whose regions are tensors of the table with a sharding each.

Its node is ["custom", "shard", ["list", tensor nodes], global shape]. A release that does not know Shards
takes that for an unregistered type, which is neither damage nor something that it can misread.
"""

from collections.abc import Callable
from typing import Any

SHARD = "shard"
SHARD_SCOPE = "shards-"
"""Begins the scope of a Shard's region. "N/K" follows: the tensor's distribution, and the region's index."""
ADAPTER = "adapter:"
"""Begins the third item of an adapter's object node. The path of its weights follows, if it has any."""
BY_KEY = "by key"


def replace_shard_nodes(node: Any, replace: Callable[[Any], Any]) -> Any:
    """Returns a copy of a valid tree, with `replace` applied to the node of each Shard."""
    if type(node) is not list:
        return node
    if node[:2] == ["custom", SHARD]:
        return replace(node)
    if node[0] in ("list", "tuple", "dict", "ordered"):
        at = 1 if node[0] in ("list", "tuple") else 2
        return [*node[:at], [replace_shard_nodes(item, replace) for item in node[at]], *node[at + 1 :]]
    if node[0] in ("object", "optimizer", "custom"):
        at = 2 if node[0] == "custom" else 1
        return [*node[:at], replace_shard_nodes(node[at], replace), *node[at + 1 :]]
    return node
