"""How ranks find each other on a store that outlives restarts and earlier Checkpointers."""

import secrets
import time
from collections.abc import Callable

from tierctl.engine.distributed.errors import name_ranks
from tierctl.engine.distributed.store import Store, pause
from tierctl.errors import RankFailed


def rendezvous(lobby: Store, rank: int, size: int, timeout: float) -> Store:
    """A board that is this meeting's alone. Rank 0 names it in its answer to each rank's random greeting."""
    mine = secrets.token_hex(8)
    if rank == 0:
        return _host(lobby, mine, size, timeout)
    lobby.append("greetings", mine)
    if not _poll(lambda: lobby.has(f"answer/{mine}"), size, timeout):
        raise _absence({0}, timeout)
    board = lobby.within(lobby.get(f"answer/{mine}"))
    lobby.delete(f"answer/{mine}")
    _arrive(board, rank)
    return board


def _host(lobby: Store, name: str, size: int, timeout: float) -> Store:
    board, answered = lobby.within(name), set[str]()
    _arrive(board, 0)

    def all_are_here() -> bool:
        board.put("beat/0", [time.monotonic(), True])  # Those who have come are waiting already.
        for greeting in {*lobby.appended("greetings")} - answered:
            lobby.put(f"answer/{greeting}", name)
            answered.add(greeting)
        return board.count("arrivals") == size

    if not _poll(all_are_here, size, timeout):
        error = _absence({*range(size)} - {*board.appended("arrived")}, timeout)
        board.append("gone", [0, str(error)])
        raise error
    lobby.delete("greetings")
    return board


def _arrive(board: Store, rank: int) -> None:
    board.put(f"beat/{rank}", [0, True])
    board.append("arrived", rank)
    board.count("arrivals", 1)


def _poll(is_done: Callable[[], bool], size: int, timeout: float) -> bool:
    began = time.monotonic()
    while not is_done():
        if (waited := time.monotonic() - began) > timeout:
            return False
        time.sleep(pause(waited, size))
    return True


def _absence(ranks: set[int], timeout: float) -> RankFailed:
    return RankFailed(
        f"{name_ranks(ranks)} opened no Checkpointer within {timeout:g} s; open it on every rank, "
        "or pass distributed=False where one rank is to work alone"
    )
