"""Times a commit and two restores of up to 100,000 ranks, each with 1,000 sharded tensors, 8 to a node.

What is real: rank 0 with its Checkpointer and its mover, the TCPStore that it hosts, and the mover of node 1.

What is played: all other ranks. `players.py` makes their requests to the store, from the rendezvous to the
last collective, with their polls, heartbeats and reads of the status. `messages.py` derives each rank's
messages from those of rank 0. Their files on the shared tier are hard links.

What is left out:
- The network, and a connection for each rank: the players share a few connections on loopback.
- The other ranks' own work. They answer as soon as rank 0 has done its own, so none is slower than rank 0.
- The traffic within a node, and between nodes other than rank 0's. Its bytes are counted, but not sent.
- The data: each shard has a few elements.
- The shared tier's metadata server, which is a local file system here. Node 1's requests to it are counted.
- `tierctl.Shard`s, whose regions rank 0 checks in the first save, and checkpoints with components.
- The agreement on a call of `due` before the save, and tensors that several ranks hold, as with HSDP.
- Replicas, and reads from other nodes' tiers. The restore at another layout reads the shared tier.
"""

from benchmarks.crowd.job import KEPT, PER_NODE, Job
from benchmarks.crowd.trial import measure
from benchmarks.harness import Bench, Report, Table, Target, in_new_process

SIZES = (1_000, 5_120, 10_000, 100_000)
_LIMITS = {
    100_000: {
        "commit, s": 10,
        "restore at the same layout, s": 30,
        "restore at another layout, s": 30,
        "peak memory of rank 0 and its store, GB": 2,
        "seal on the shared tier, s": 10,
    },
    5_120: {
        f"tierctl ls of {KEPT} checkpoints, s": 10,
        "read by that ls, MB": 10,
        "metadata that rank 0 reads to restore, MB": 2,
    },
}


def run(bench: Bench) -> Report:
    """Runs each size once, since the largest takes minutes."""
    results = {size: in_new_process(measure, Job(size), bench.disk / str(size)) for size in SIZES}
    header = ["ranks (nodes)", *(f"{size:,} ({size // PER_NODE:,})" for size in SIZES), "growth"]
    rows = []
    for what, first in results[SIZES[0]].items():
        figures = [results[size][what] for size in SIZES]
        texts = (f"{figure:,.0f}" if figure >= 100 else f"{figure:.3g}" for figure in figures)
        rows.append([what, *texts, f"{figures[-1] / first:.1f}×" if first else ""])
    targets = []
    for size, limits in _LIMITS.items():
        for what, limit in limits.items():
            name, _, unit = what.rpartition(", ")
            targets.append(Target(f"{size:,} ranks: {name}", results[size][what], limit, f" {unit}"))
    return Report(Table(header, rows), targets)
