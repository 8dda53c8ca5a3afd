"""Writes checkpoints in other tools' formats with those tools, and starts runs from them."""

import json
import warnings

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

import tierctl
from support.training import new_state, train

WIDTH = 160
"""With it, a weight is too large to be loaded along with the headers around it."""


def trained_state(width=WIDTH):
    train(state := new_state(width=width), 2)
    return state


def fresh_state(*keys, width=WIDTH):
    state = new_state(seed=1, width=width)
    return {key: state[key] for key in keys or ("model", "optim", "sched")}


def start_from(site, source, state, **options):
    with tierctl.Checkpointer(site.policy(lustre={})) as ckpt:
        return ckpt.restore(state, source=source, **options)


def save_dcp(content, folder, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # DCP warns that there is only one process.
        dcp.save(content, storage_writer=dcp.FileSystemWriter(folder, **options), no_dist=True)
    return folder


def by_name(state, **options):
    """Returns the state dicts of the model and the optimizer, as DCP's helper gives them."""
    return get_state_dict(state["model"], state["optim"], options=StateDictOptions(**options))


def save_torch(content, path, **options):
    torch.save(content, path, **options)
    return path


def save_index(weights, folder):
    """Writes one safetensors file for each tensor, and returns their index."""
    folder.mkdir()
    shards = {key: f"model-{n + 1:05}-of-{len(weights):05}.safetensors" for n, key in enumerate(weights)}
    for key, name in shards.items():
        save_file({key: weights[key]}, folder / name)
    (index := folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    return index


def save_trainer_folder(state, folder, step=500):
    """Writes the files of a Trainer's checkpoint, for tests that need no transformers."""
    folder.mkdir()
    save_file(state["model"].state_dict(), folder / "model.safetensors")
    torch.save({}, folder / "training_args.bin")
    torch.save(state["optim"].state_dict(), folder / "optimizer.pt")
    torch.save(state["sched"].state_dict(), folder / "scheduler.pt")
    (folder / "trainer_state.json").write_text(json.dumps({"global_step": step}))
    return folder
