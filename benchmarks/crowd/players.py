"""Processes that make the requests of all ranks but rank 0, with the product's own encoding and pacing."""

import heapq
import itertools
import multiprocessing
import time
from collections import Counter
from collections.abc import Generator, Iterator
from functools import lru_cache
from multiprocessing.connection import Connection
from typing import Any

import torch.distributed as dist

from benchmarks.crowd.job import Job, ranks_of
from benchmarks.crowd.messages import Cue, result_of
from tierctl.engine.distributed import rendezvous, rounds
from tierctl.engine.distributed.heartbeat import BEATS_PER_SILENCE
from tierctl.engine.distributed.large_values import parent_of
from tierctl.engine.distributed.rpc import Address, Client
from tierctl.engine.distributed.status import NodeRequests
from tierctl.engine.distributed.store import _ABSENT, Store, decode, poll_interval, status_interval

PROCESSES = 2
_SILENCE = 60.0
_TASKS_PER_TURN = 64
_MIN_PAUSE = 0.005
_FETCHED_ON_DEMAND = ("addresses",)
_PERIODIC_KEYS = ("/status", "/relays")

Task = Iterator[float]
"""Makes requests, and yields the seconds for which it then sleeps."""


class Players:
    """Rank 0's handle on the processes. Create it before any thread, since it forks."""

    def __init__(self, job: Job, port: int) -> None:
        context = multiprocessing.get_context("fork")
        self._pipes, self._processes = [], []
        for index in range(PROCESSES):
            ours, theirs = context.Pipe()
            nodes = range(index, job.nodes, PROCESSES)
            self._processes.append(
                context.Process(target=_play, args=(job, nodes, port, theirs), daemon=True)
            )
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def send(self, message: object) -> None:
        for pipe in self._pipes:
            pipe.send(message)

    def finish(self) -> Counter[str]:
        """Waits until every node has read every outcome. Returns what was counted since the last call."""
        self.send("finish")
        return sum((pipe.recv() for pipe in self._pipes), Counter[str]())

    def stop(self) -> None:
        for process in self._processes:
            process.kill()
            process.join()


def _play(job: Job, nodes: range, port: int, pipe: Connection) -> None:
    pipe.recv()  # The store is up.
    _Player(job, nodes, dist.TCPStore("127.0.0.1", port, wait_for_workers=False), pipe).run()


class _Player:
    """Plays some nodes on one thread and one connection. Each node has its own tasks, and its own clock."""

    def __init__(self, job: Job, nodes: range, connection: Any, pipe: Connection) -> None:
        self._job, self._nodes, self._connection, self._pipe = job, nodes, connection, pipe
        self._root = self._store = Store(connection, "tierctl/", _SILENCE)
        self._root._call = self._request  # type: ignore[assignment]
        self._counts = Counter[str]()
        self._tasks: list[tuple[float, int, Task]] = []
        self._order = itertools.count()
        self._cues: list[Cue] = []
        self._idle: dict[int, Task] = {}
        """The nodes that have read every outcome, and wait for the next cue."""
        self._rank_0: Address | None = None
        self._fetched: dict[tuple[int, str], str] = {}

    def run(self) -> None:
        for node in self._nodes:
            self._start(self._collectives(node))
        is_awaited, cpu = False, time.process_time_ns()
        while True:
            for _ in range(_TASKS_PER_TURN):
                if not self._tasks or self._tasks[0][0] > time.monotonic():
                    break
                if (sleep := next(task := heapq.heappop(self._tasks)[2])) >= 0:
                    self._start(task, sleep)
            if is_awaited and len(self._idle) == len(self._nodes):
                self._counts["CPU ns"] = time.process_time_ns() - cpu
                self._pipe.send(self._counts)
                self._counts, is_awaited, cpu = Counter(), False, time.process_time_ns()
            pause = self._tasks[0][0] - time.monotonic()
            if self._pipe.poll(0 if pause <= 0 else max(pause, _MIN_PAUSE)):
                is_awaited |= self._handle(self._pipe.recv())

    def _start(self, task: Task, delay: float = 0) -> None:
        heapq.heappush(self._tasks, (time.monotonic() + delay, next(self._order), task))

    def _handle(self, message: object) -> bool:
        if isinstance(message, Address):
            self._rank_0 = message
        elif isinstance(message, Cue):
            self._cues.append(message)
            while self._idle:
                self._start(self._idle.popitem()[1])
        return message == "finish"

    def _request(self, method: str, *arguments: Any) -> Any:
        """Calls the store. The product's own way takes a thread for each call, for the sake of a timeout."""
        reply = getattr(self._connection, method)(*arguments)
        if reply == _ABSENT or arguments[0].endswith(_PERIODIC_KEYS) or "/beat/" in arguments[0]:
            self._counts["periodic requests"] += 1
        else:
            self._counts["requests"] += 1
            self._counts["bytes"] += len(reply if type(reply) is bytes else arguments[-1])
        return reply

    # One node

    def _collectives(self, node: int) -> Task:
        def steps() -> Task:
            ranks = [rank for rank in ranks_of(node) if rank]
            yield from self._join(ranks)
            requests = NodeRequests(self._store, ranks[0])
            self._start(self._beat(requests, ranks))
            self._start(self._watch(), status_interval(self._job.nodes, _SILENCE) * node / self._job.nodes)
            for index in itertools.count():
                if index == len(self._cues):
                    self._idle[node] = task
                    yield -1
                yield from self._round(node, ranks, self._cues[index])

        return (task := steps())

    def _join(self, ranks: list[int]) -> Task:
        """The requests of `rendezvous.join`, which cannot be called since it sleeps."""
        tokens = {rank: rendezvous.new_name() for rank in ranks}
        for token in tokens.values():
            self._root.append("tokens", token)
        for rank, token in tokens.items():
            name = yield from self._poll(self._root, f"reply/{token}", self._job.ranks, at_once=True)
            self._root.delete(f"reply/{token}")
            self._store = self._root.namespace(decode(name))
            rounds.send_entries(self._store, "join", [(rank, None)])

    def _beat(self, requests: NodeRequests, ranks: list[int]) -> Task:
        for number in itertools.count(1):
            requests.put_beats([[rank, number, True] for rank in ranks])
            yield 2 * _SILENCE / BEATS_PER_SILENCE

    def _watch(self) -> Task:
        while True:
            self._store.get_encoded("status")
            yield status_interval(self._job.nodes, _SILENCE)

    def _round(self, node: int, ranks: list[int], cue: Cue) -> Task:
        store = self._store
        entries = [(rank, {"what": cue.what, "result": result_of(self._job, cue, rank)}) for rank in ranks]
        rounds.send_entries(store, cue.number, entries)
        text = yield from self._poll(store, rounds.outcome_key(cue.number), self._job.nodes)
        outcome, tickets = _decoded(text)
        if "has parts" in outcome:
            store.get_encoded(rounds.part_key(cue.number, node))
        for ticket in tickets if node else ():
            self._fetch(node, *ticket)

    def _poll(
        self, store: Store, key: str, clients: int, *, at_once: bool = False
    ) -> Generator[float, None, str]:
        began = time.monotonic()
        if not at_once:
            yield poll_interval(0, clients)
        while (text := store.get_encoded(key)) is None:
            yield poll_interval(time.monotonic() - began, clients)
        return text

    def _fetch(self, node: int, topic: str, digest: str, size: int) -> None:
        """Counts a large value that the node lacks. Only rank 0's children really download it."""
        if topic in _FETCHED_ON_DEMAND or self._fetched.get((node, topic)) == digest:
            return
        self._fetched[node, topic] = digest
        self._counts["bytes from parents"] += size
        if parent_of(node) == 0:
            assert self._rank_0
            client = Client(self._rank_0, _SILENCE)
            client.call("large value", topic, digest, size, into=memoryview(bytearray(size)))
            client.close()


@lru_cache(maxsize=4)
def _decoded(text: str) -> tuple[dict[str, Any], list[Any]]:
    """Returns an outcome and its tickets. Real nodes decode it side by side, so a player does so once."""
    outcome = decode(text)
    return outcome, list(_tickets(outcome))


def _tickets(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        if value.keys() == {"held"}:
            yield value["held"]
        for item in value.values():
            yield from _tickets(item)
