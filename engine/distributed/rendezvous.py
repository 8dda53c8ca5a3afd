"""Lets the ranks find each other on a store that may hold keys from restarts and earlier Checkpointers."""

import secrets
import time
from collections.abc import Callable

from tierctl.engine.distributed.errors import name_ranks
from tierctl.engine.distributed.heartbeat import put_beat
from tierctl.engine.distributed.store import Store, poll_interval
from tierctl.errors import RankFailed


def rendezvous(root: Store, rank: int, size: int, timeout: float) -> Store:
    """Returns a fresh namespace of `root`, the same on every rank.

    Each rank posts a random token, and rank 0 replies to each token with the name of the namespace.
    """
    token = secrets.token_hex(8)
    if rank == 0:
        return _host(root, token, size, timeout)
    root.append("tokens", token)
    if not _poll(lambda: root.has(f"reply/{token}"), size, timeout):
        raise _missing_ranks_error({0}, timeout)
    store = root.namespace(root.get(f"reply/{token}"))
    root.delete(f"reply/{token}")
    _join(store, rank)
    return store


def _host(root: Store, name: str, size: int, timeout: float) -> Store:
    """Rank 0's side: replies to the tokens until every rank has joined the namespace `name`."""
    store = root.namespace(name)
    answered: set[str] = set()
    _join(store, 0)

    def all_have_joined() -> bool:
        put_beat(store, 0, time.monotonic(), is_busy=True)  # Joined ranks watch this heartbeat.
        for token in {*root.appended("tokens")} - answered:
            root.put(f"reply/{token}", name)
            answered.add(token)
        return store.count("join count") == size

    if not _poll(all_have_joined, size, timeout):
        error = _missing_ranks_error({*range(size)} - {*store.appended("joined")}, timeout)
        store.append("aborts", [0, str(error)])
        raise error
    root.delete("tokens")
    return store


def _join(store: Store, rank: int) -> None:
    put_beat(store, rank, 0, is_busy=True)
    store.append("joined", rank)
    store.count("join count", 1)


def _poll(is_done: Callable[[], bool], size: int, timeout: float) -> bool:
    began = time.monotonic()
    while not is_done():
        if (waited := time.monotonic() - began) > timeout:
            return False
        time.sleep(poll_interval(waited, size))
    return True


def _missing_ranks_error(ranks: set[int], timeout: float) -> RankFailed:
    return RankFailed(
        f"{name_ranks(ranks)} opened no Checkpointer within {timeout:g} s; open it on every rank, "
        "or pass distributed=False to use it on one rank only"
    )
