"""One rank of the `release` benchmark. It saves once for each line on stdin, and prints the times."""

import json
import os
import sys
from time import perf_counter

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import tierctl
from benchmarks.states import synchronize
from benchmarks.workload import Training


def main(policy: dict[str, object], store: str, rank: int, ranks: int) -> None:
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // ranks))
    state = Training.load().state
    if ranks > 1:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", store, rank=rank, world_size=ranks)
        state["model"] = DistributedDataParallel(state["model"])
    with tierctl.Checkpointer(policy) as ckpt:
        for step, _ in enumerate(sys.stdin, 1):
            synchronize()
            if ranks > 1:
                dist.barrier()
            began = perf_counter()
            ckpt.save(step, state)
            stall = perf_counter() - began
            ckpt.fence()
            copied = perf_counter() - began
            ckpt.wait()
            print(json.dumps([stall, copied]), flush=True)
    if ranks > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
