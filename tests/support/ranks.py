"""Real ranks on gloo, on "nodes" with folders of their own. The ranks fork from a server with torch."""

import logging
import os
import pickle
import shutil
import socket
import textwrap
import traceback
from dataclasses import dataclass, field
from datetime import timedelta
from multiprocessing.connection import wait
from typing import Any

from support.fork_server import adopt_environment
from support.forking import CONTEXT, start_server


@dataclass
class Outcome:
    """How the program of one rank ended."""

    result: Any = None
    """What the program left in its variable `result`."""
    error: Exception | None = None
    traceback: str = ""
    warnings: list = field(default_factory=list)
    status: int = 0
    """The exit status. It is negative if a signal killed the rank, and the other fields are then empty."""


def node_policy(site, save=None, **tiers):
    """Like `site.policy`, but each node has its own "host" and "nvme", below `site.root(tier)`."""
    for name in tiers.keys() & {"host", "nvme"}:
        tiers[name] = {"path": f"{site.root(name)}/${{TIERCTL_NODE:-login}}", **tiers[name]}
    return site.policy(save, **tiers)


def steps_on(site, tier, node):
    """Returns the steps that are sealed on that node's part of the tier."""
    sealed = (site.root(tier) / node).glob("*/step-*/manifest.json")
    return sorted(int(path.parent.name.split("-")[1]) for path in sealed)


def wipe_node(site, node):
    site.wait_for_processes()
    for tier in ("host", "nvme"):
        shutil.rmtree(site.root(tier) / node, ignore_errors=True)


class Job:
    """Runs a program on several ranks. `nodes` has each rank's node as a letter, such as "aabb".

    `racks` maps nodes to their failure domains. The program can use `rank`, `size`, `policy`, the
    `variables`, and all the names of `support.parallel`.
    """

    def __init__(self, site, nodes, program, racks=None, **variables):
        start_server()
        listener = socket.create_server(("127.0.0.1", 0))
        variables |= {"size": len(nodes), "policy": str(site.policy_file)}
        self.processes, self._pipes = [], []
        for rank, node in enumerate(nodes):
            ours, theirs = CONTEXT.Pipe(duplex=False)
            environment = os.environ | {
                "TIERCTL_NODE": node,
                "TIERCTL_FAILURE_DOMAIN": (racks or {}).get(node, ""),
            }
            store = (listener if rank == 0 else None), listener.getsockname()[1]
            arguments = textwrap.dedent(program), variables | {"rank": rank}, environment, store, theirs
            self.processes.append(CONTEXT.Process(target=_rank, args=arguments))
            self.processes[-1].start()
            self._pipes.append(ours)
            theirs.close()
        listener.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.join()

    def outcomes(self, timeout=120):
        """Waits for all ranks to end, and returns an Outcome for each."""
        found = []
        for process, pipe in zip(self.processes, self._pipes, strict=True):
            assert wait([pipe, process.sentinel], timeout), f"rank {len(found)} hangs; before it: {found}"
            try:
                found.append(pickle.loads(pipe.recv_bytes()) if pipe.poll() else Outcome())
            except EOFError:
                found.append(Outcome())
        for process, outcome in zip(self.processes, found, strict=True):
            process.join(timeout)
            outcome.status = process.exitcode
        return found


def outcomes_of(site, nodes, program, **variables):
    """Runs a Job to its end, and returns each rank's Outcome."""
    with Job(site, nodes, program, **variables) as job:
        return job.outcomes()


def results_of(site, nodes, program, **variables):
    """Runs a Job in which every rank must succeed, and returns each rank's `result`."""
    outcomes = outcomes_of(site, nodes, program, **variables)
    assert not any(o.error or o.status for o in outcomes), "\n".join(
        f"{o.status} {o.traceback}" for o in outcomes
    )
    return [outcome.result for outcome in outcomes]


class _Warnings(logging.Handler):
    def __init__(self, outcome):
        super().__init__(logging.WARNING)
        self.outcome = outcome

    def emit(self, record):
        self.outcome.warnings.append(record.getMessage())


def _rank(program, variables, environment, store, pipe):
    import atexit

    import torch
    import torch.distributed as dist

    from support import parallel

    adopt_environment(environment)
    outcome, names = Outcome(), vars(parallel) | variables
    logging.getLogger("tierctl").addHandler(_Warnings(outcome))
    try:
        (listener, port), rank, size = store, variables["rank"], variables["size"]
        takes_socket = torch.__version__ >= "2.13"  # The libuv server of 2.6 does not.
        serving = {"is_master": True, "master_listen_fd": listener.detach()} if listener else {}
        store = dist.TCPStore(
            "127.0.0.1", port, size, timeout=timedelta(seconds=60), use_libuv=takes_socket, **serving
        )
        dist.init_process_group(
            "gloo", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=60)
        )
        exec(compile(program, "<program>", "exec"), names)
    except Exception as error:
        outcome.error, outcome.traceback = error, traceback.format_exc()
    atexit._run_exitfuncs()  # A forked process would skip them.
    outcome.result = names.get("result")
    pipe.send_bytes(pickle.dumps(outcome))
