"""Compares `restore(source=...)` with each format's own loader, and measures a rank's peak memory."""

import json
import logging
import resource
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from time import perf_counter

import psutil
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import tierctl
from benchmarks.harness import (
    Bench,
    Figures,
    Report,
    Table,
    Target,
    in_new_process,
    interleave,
    ms,
    set_cache,
)
from benchmarks.ranks import RANKS, join_group
from benchmarks.states import State, device, state_dicts, synchronize

WIDTH, LAYERS, VOCABULARY = 768, 6, 25_000
"""A transformer with 62M parameters: 250 MB of weights, and 740 MB with AdamW's state."""
SHARDS = 3
BUFFER_MB = 150
"""The most that a rank may hold beyond its share: an 8 MiB buffer for each of 16 threads, and the headers."""


def _new_state(*, with_optimizer: bool, sharded: bool = False) -> State:
    """Returns a model whose memory is allocated, and an optimizer that has no state yet."""
    with torch.device("meta"):
        layers = (nn.TransformerEncoderLayer(WIDTH, 12, 4 * WIDTH) for _ in range(LAYERS))
        model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *layers)
    if sharded:
        fully_shard(model, mesh=init_device_mesh("cpu", (RANKS,)))
    model.to_empty(device="cpu" if sharded else device())
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    optimizer = {"optim": torch.optim.AdamW(model.parameters())} if with_optimizer else {}
    return {"model": model, **optimizer}


def _write_all(bench: Bench) -> list[float]:
    """Writes one state in every format, and returns the sums of its weights and moments."""
    state = _new_state(with_optimizer=True)
    for parameter in state["model"].parameters():
        parameter.grad = torch.rand_like(parameter)
    state["optim"].step()
    folders = {name: bench.disk / name for name in LOADERS}
    for folder in folders.values():
        folder.mkdir()
    weights, optim = get_state_dict(state["model"], state["optim"])
    warnings.filterwarnings("ignore", "torch.distributed is")
    dcp.save({"model": weights, "optim": optim}, checkpoint_id=folders["DCP"], no_dist=True)
    torch.save(state_dicts(state), folders["torch.save"] / "state.pt")
    save_file(weights, folders["safetensors"] / "model.safetensors")
    shard_of = {key: f"{number % SHARDS}.safetensors" for number, key in enumerate(weights)}
    for shard in {*shard_of.values()}:
        save_file({k: v for k, v in weights.items() if shard_of[k] == shard}, folders["Trainer"] / shard)
    (folders["Trainer"] / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    (folders["Trainer"] / "trainer_state.json").write_text(json.dumps({"global_step": 1}))
    torch.save(state["optim"].state_dict(), folders["Trainer"] / "optimizer.pt")
    return _sums_of(state)


def _load_dcp(state: State, folder: Path) -> None:
    weights, optim = get_state_dict(state["model"], state["optim"])
    dcp.load({"model": weights, "optim": optim}, checkpoint_id=folder, no_dist=True)
    set_state_dict(state["model"], state["optim"], model_state_dict=weights, optim_state_dict=optim)


def _load_trainer(state: State, folder: Path) -> None:
    for shard in folder.glob("*.safetensors"):
        state["model"].load_state_dict(load_file(shard), strict=False)
    state["optim"].load_state_dict(torch.load(folder / "optimizer.pt", "cpu"))


def _load_safetensors(state: State, folder: Path) -> None:
    state["model"].load_state_dict(load_file(folder / "model.safetensors"))


def _load_torch(state: State, folder: Path) -> None:
    for key, saved in torch.load(folder / "state.pt", "cpu").items():
        state[key].load_state_dict(saved)


LOADERS: dict[str, Callable[[State, Path], None]] = {
    "DCP": _load_dcp,
    "Trainer": _load_trainer,
    "safetensors": _load_safetensors,
    "torch.save": _load_torch,
}


def _source(bench: Bench, name: str) -> Path:
    return bench.disk / name / ("state.pt" if name == "torch.save" else "")


def _sums_of(state: State) -> list[float]:
    """Returns the sum of the weights, and that of the moments if there is an optimizer."""
    weights = [parameter.detach() for parameter in state["model"].parameters()]
    tensors = [weights]
    if optim := state.get("optim"):
        tensors.append([optim.state[parameter]["exp_avg"] for parameter in state["model"].parameters()])
    return [sum(tensor.double().sum().item() for tensor in each) for each in tensors]


def _time(bench: Bench, name: str, expected: list[float], is_ours: bool, is_warm: bool) -> float:
    """Returns the seconds of one load."""
    logging.getLogger("tierctl").setLevel(logging.ERROR)  # Each restore warns that the run is new.
    warnings.filterwarnings("ignore", "torch.distributed is")
    state = _new_state(with_optimizer=name != "safetensors")
    if name == "DCP":  # DCP needs the moments to exist, and the step that creates them is not its time.
        get_state_dict(state["model"], state["optim"])
    set_cache(bench.disk / name, warm=is_warm)
    with tierctl.Checkpointer(bench.policy("run", in_memory=False)) as ckpt:
        synchronize()
        began = perf_counter()
        if is_ours:
            ckpt.restore(state, source=_source(bench, name))
        else:
            LOADERS[name](state, bench.disk / name)
        synchronize()
        seconds = perf_counter() - began
    assert _sums_of(state) == expected[: len(state)]
    return seconds


def _time_format(bench: Bench, name: str, expected: list[float]) -> dict[str, Figures]:
    """Times each load in a new process, as a job starts, with a cold page cache and with a warm one."""

    def trial(is_ours: bool) -> Figures:
        return tuple(in_new_process(_time, bench, name, expected, is_ours, warm) for warm in (False, True))

    return interleave({who: partial(trial, who == "tierctl") for who in ("own", "tierctl")}, bench.rounds)


def _rank_memory(bench: Bench, name: str, rank: int) -> Figures:
    """Returns the MB of this rank's share of the state, and the most that it held during the restore."""
    logging.getLogger("tierctl").setLevel(logging.ERROR)
    join_group(bench, rank)
    state = _new_state(with_optimizer=name != "safetensors", sharded=True)
    with tierctl.Checkpointer(bench.policy("run", in_memory=False)) as ckpt:
        others = psutil.Process().memory_info().rss - _local_bytes(state)
        ckpt.restore(state, source=_source(bench, name))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - others
    dist.destroy_process_group()
    return _local_bytes(state) / 1e6, peak / 1e6


def _local_bytes(state: State) -> int:
    moments = (
        (t for entry in state["optim"].state.values() for t in entry.values()) if "optim" in state else ()
    )
    return sum(tensor.to_local().nbytes for tensor in (*state["model"].parameters(), *moments) if tensor.ndim)


def run(bench: Bench) -> Report:
    expected = in_new_process(_write_all, bench)
    rows, targets = [], []
    for name in LOADERS:
        times = _time_format(bench, name, expected)
        (bench.memory / "store").unlink(missing_ok=True)
        with ThreadPoolExecutor(RANKS) as launcher:
            sizes = launcher.map(partial(in_new_process, _rank_memory, bench, name), range(RANKS))
        share, peak = max(sizes, key=lambda size: size[1] - size[0])
        rows.append([name])
        for cache, own, ours in zip(("cold", "warm"), times["own"], times["tierctl"], strict=True):
            rows[-1] += [ms(own), ms(ours), f"{ours / own:.2f}"]
            targets.append(Target(f"{name} as a source ÷ its own loader, {cache}", ours / own, 1.2))
        rows[-1] += [f"{share:.0f}", f"{peak:.0f}"]
        targets.append(
            Target(f"{name} as a source: a rank's peak over its share", peak - share, BUFFER_MB, " MB")
        )
    columns = [
        f"{cache}: {what}" for cache in ("cold", "warm") for what in ("own, ms", "tierctl, ms", "ratio")
    ]
    return Report(Table(["", *columns, f"share of 1 of {RANKS} ranks, MB", "its peak, MB"], rows), targets)
