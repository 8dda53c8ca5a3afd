"""Times a framework's own saves and loads against tierctl's, on two ranks. Each time is the slower rank's."""

import itertools
import json
import os
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.multiprocessing import start_processes

import tierctl
from benchmarks.harness import Bench, Figures, Report, Table, Target, interleave, ms
from benchmarks.ranks import RANKS, join_group, slowest, timed
from benchmarks.states import State

TIERCTL = "tierctl"


class ModelSize(NamedTuple):
    layers: int
    width: int
    heads: int
    vocabulary: int


SIZE = ModelSize(1, 64, 2, 512) if os.environ.get("TIERCTL_BENCH_TINY") else ModelSize(12, 768, 12, 50304)
"""The size of GPT-2, or with TIERCTL_BENCH_TINY=1 a size that only tries the benchmark's code."""


def _nothing(*_: object) -> None:
    pass


@dataclass(frozen=True)
class Method:
    """One way to save and load. Every rank makes each call, and only `save` and `load` are timed."""

    save: Callable[[int], Any]
    """Saves the step that it is given."""
    load: Callable[[], object] | None = None
    """Loads the last save into the live state."""
    wait: Callable[[Any], object] = _nothing
    """Gets what `save` returned, and waits for the work that continues in the background."""
    prepare: Callable[[], object] = _nothing
    """Runs before each save."""
    close: Callable[[], object] = _nothing


@dataclass(frozen=True)
class Methods:
    """What one rank compares."""

    weights: Callable[[], torch.Tensor]
    """Returns a live local tensor of the model, which is zeroed before each load and checked after it."""
    own: Method
    """The framework's default."""
    tiered: Method
    others: Mapping[str, Method] = field(default_factory=dict)
    """More rows for the table, such as the framework's asynchronous save."""


def in_folder(
    folder: Path,
    save: Callable[[Path], Any],
    load: Callable[[Path], object] | None = None,
    wait: Callable[[Any], object] = _nothing,
) -> Method:
    """Returns the method of a framework's functions that take a folder. It is emptied before each save."""

    def empty_folder() -> None:
        if dist.get_rank() == 0:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)

    return Method(lambda _: save(folder), load and partial(load, folder), wait, empty_folder)


def with_checkpointer(policy: Mapping[str, Any], state: Callable[[], State]) -> Method:
    """Returns the method of a Checkpointer. The time that `state` takes counts for each save and restore."""
    ckpt = tierctl.Checkpointer(policy)
    return Method(
        save=lambda step: ckpt.save(step, state()),
        load=lambda: ckpt.restore(state()),
        wait=lambda _: ckpt.wait(),
        close=ckpt.close,
    )


def compare(bench: Bench, framework: str, set_up: Callable[[Bench], Methods]) -> Report:
    """Runs the benchmark. `set_up` is a module's function, which each rank calls in a new interpreter.

    The ranks have a process group by then, and torchrun's variables for their rank and the world size.
    """
    start_processes(_rank, (bench, framework, set_up), RANKS)
    results = json.loads((bench.memory / "results.json").read_text())
    own, tiered = results[framework], results[TIERCTL]
    rows = []
    for name, figures in results.items():
        rows.append([name])
        for seconds, own_seconds in zip(figures, own, strict=True):
            rows[-1] += [ms(seconds), f"{seconds / own_seconds:.2f}" if seconds else ""]
    targets = [
        Target(f"{framework}: tierctl's stall ÷ its own save", tiered[0] / own[0], 0.2),
        Target(f"{framework}: restore from memory ÷ its own load, warm", tiered[1] / own[1], 0.7),
    ]
    return Report(Table(["", "training stalls, ms", "÷ own", "warm load, ms", "÷ own"], rows), targets)


def _rank(rank: int, bench: Bench, framework: str, set_up: Callable[[Bench], Methods]) -> None:
    os.environ.update(dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)))
    os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(RANKS)))
    os.environ.update(HF_HUB_OFFLINE="1", WANDB_MODE="disabled")
    join_group(bench, rank)
    compared = set_up(bench)
    methods = {framework: compared.own, TIERCTL: compared.tiered, **compared.others}
    steps = itertools.count(1)
    saves = {name: partial(_save, method, steps.__next__) for name, method in methods.items()}
    stalls = interleave(saves, bench.few_rounds, warm_ups=2)
    loads = {name: partial(_load, m.load, compared.weights) for name, m in methods.items() if m.load}
    load_times = interleave(loads, bench.few_rounds, warm_ups=1)
    for method in methods.values():
        method.close()
    if rank == 0:
        results = {name: stalls[name] + load_times.get(name, (0,)) for name in methods}
        (bench.memory / "results.json").write_text(json.dumps(results))
    dist.destroy_process_group()


def _save(method: Method, next_step: Callable[[], int]) -> Figures:
    method.prepare()
    stall, saving = timed(partial(method.save, next_step()))
    method.wait(saving)
    return slowest(stall)


def _load(load: Callable[[], object], weights: Callable[[], torch.Tensor]) -> Figures:
    expected = weights().detach().clone()
    assert expected.any(), "these weights cannot show whether a load has filled them"
    weights().detach().zero_()
    seconds, _ = timed(load)
    assert torch.equal(weights(), expected), "the load did not bring the weights back"
    return slowest(seconds)
