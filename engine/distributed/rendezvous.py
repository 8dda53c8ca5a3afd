"""Lets the ranks find each other on a store that may hold keys from restarts and earlier Checkpointers.

Each rank posts a random token, and rank 0 replies to each token with the name of a fresh namespace.
"""

import secrets
import time
from collections.abc import Callable

from tierctl.engine.distributed import rounds
from tierctl.engine.distributed.errors import name_ranks
from tierctl.engine.distributed.store import ListReader, Store, poll_interval
from tierctl.errors import RankFailed

_JOIN = "join"


def new_name() -> str:
    return secrets.token_hex(8)


def join(root: Store, rank: int, size: int, timeout: float) -> Store:
    """The side of each other rank. Returns the namespace that rank 0 has chosen."""
    token = new_name()
    root.append("tokens", token)
    if not (name := _poll(lambda: root.get(f"reply/{token}"), size, timeout)):
        raise _missing_ranks_error([0], timeout)
    root.delete(f"reply/{token}")
    store = root.namespace(str(name))
    rounds.send_entries(store, _JOIN, [(rank, None)])
    return store


def host(root: Store, name: str, size: int, timeout: float) -> None:
    """Rank 0's side: replies to the tokens until every rank has joined the namespace `name`."""
    store = root.namespace(name)
    tokens, joined = ListReader(root, "tokens"), rounds.Entries(store, _JOIN, size)
    rounds.send_entries(store, _JOIN, [(0, None)])

    def all_have_joined() -> bool:
        root.put_many({f"reply/{token}": name for token in tokens.read_new()})
        return joined.poll() is not None

    if not _poll(all_have_joined, size, timeout):
        raise _missing_ranks_error(joined.absent(), timeout)
    root.delete("tokens")
    rounds.delete_entries(store, _JOIN)


def _poll(read: Callable[[], object], size: int, timeout: float) -> object:
    """Returns the first true result of `read`, or a false one after `timeout`."""
    began = time.monotonic()
    while not (result := read()) and (waited := time.monotonic() - began) <= timeout:
        time.sleep(poll_interval(waited, size))
    return result


def _missing_ranks_error(ranks: list[int], timeout: float) -> RankFailed:
    return RankFailed(
        f"{name_ranks(ranks)} opened no Checkpointer within {timeout:g} s; open it on every rank, "
        "or pass distributed=False to use it on one rank only"
    )
