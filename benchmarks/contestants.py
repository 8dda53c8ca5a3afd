"""Opens each compared saver by name, and defines the peers that need a package other than torch."""

from functools import partial
from pathlib import Path

import safetensors.torch
import torchsnapshot

from benchmarks.harness import Bench
from benchmarks.savers import (
    CACHED_DCP,
    EAGER,
    LAZY,
    Finish,
    Peer,
    Saver,
    Tierctl,
    Write,
    cached_stager,
    dcp_async_save,
    dcp_save,
    torch_save,
)
from benchmarks.states import State, state_dicts, tensors_of


def safetensors_save(state: State, folder: Path) -> None:
    safetensors.torch.save_file(tensors_of(state_dicts(state)), folder / "state.safetensors")


def as_statefuls(state: State) -> State:
    return {k: torchsnapshot.StateDict(v) if isinstance(v, dict) else v for k, v in state.items()}


def snapshot_take(state: State, folder: Path) -> None:
    torchsnapshot.Snapshot.take(str(folder), as_statefuls(state))


def snapshot_async_take(state: State, folder: Path) -> Finish:
    return torchsnapshot.Snapshot.async_take(str(folder), as_statefuls(state)).wait


_WRITES: dict[str, Write] = {
    "torch.save": torch_save,
    "safetensors": safetensors_save,
    "dcp.save": dcp_save,
    "dcp.async_save": dcp_async_save,
    "torchsnapshot take": snapshot_take,
    "torchsnapshot async_take": snapshot_async_take,
}
NAMES = (*sorted([*_WRITES, CACHED_DCP]), EAGER, LAZY)


def open_saver(name: str, bench: Bench) -> Saver:
    if name in (EAGER, LAZY):
        return Tierctl(bench.policy(name, "lazy" if name == LAZY else "eager"))
    write = partial(dcp_async_save, stager=cached_stager()) if name == CACHED_DCP else _WRITES[name]
    return Peer(bench.disk / name, write)
