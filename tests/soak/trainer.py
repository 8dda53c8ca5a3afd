"""What each rank runs: FSDP2 training that goes only as far as it is let, and writes down what it does."""

import hashlib
import json
import logging
import os
import traceback
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

import tierctl
from support.parallel import gathered, parallel_state
from support.training import bits
from support.waiting import wait_for

SAVE_EVERY, PIN_EVERY = 5, 100
_WIDTH = 32


def score_of(step):
    return int(hashlib.sha256(str(step).encode()).hexdigest()[:6], 16) / step


def digest_of(value):
    """Of plain data and whole tensors."""
    if isinstance(value, dict):
        value = sorted((str(key), digest_of(item)) for key, item in value.items())
    elif isinstance(value, list | tuple):
        value = [digest_of(item) for item in value]
    data = bits(value) if isinstance(value, torch.Tensor | np.ndarray) else repr(value).encode()
    return hashlib.sha256(data).hexdigest()[:16]


def train(policy, folder, job, steps):
    folder, rank = Path(folder), dist.get_rank()
    os.dup2(os.open(folder / f"{job}.log", os.O_WRONLY | os.O_APPEND), 2)  # The movers' too.
    logging.getLogger("tierctl").handlers = [logging.StreamHandler()]
    with open(folder / f"{job}-{rank}.events", "a", buffering=1) as events:

        def tell(**event):
            events.write(json.dumps(event) + "\n")

        try:
            with tierctl.Checkpointer(policy) as ckpt:
                _train(ckpt, folder / "allowed", steps, tell)
        except Exception as error:
            tell(error=traceback.format_exc(), is_ours=isinstance(error, tierctl.Error))
            os._exit(1)


def control(steps):
    """Without tierctl. For each step: this rank's loss, and for each save, a digest of the whole state."""
    state, losses, digests = _new_state(), {}, {}
    for step in range(1, steps + 1):
        losses[step] = _step(state, step)
        if step % SAVE_EVERY == 0:
            digests[step] = digest_of(_whole(state))
    return losses, digests


def _train(ckpt, allowed, steps, tell):
    state = _new_state()
    restored = ckpt.restore(state)
    tell(restored=restored.step if restored else 0, tier=restored and restored.tier)
    for step in range(restored.step + 1 if restored else 1, steps + 1):
        wait_for(lambda step=step: int(allowed.read_text()) >= step, "leave to go on", patience=600)
        loss = _step(state, step)
        if ckpt.due(step):
            ckpt.save(step, state, {"score": score_of(step)}, None if step % PIN_EVERY else f"v{step}")
        tell(step=step, loss=loss)
    tell(digest=digest_of(_whole(state)))


def _new_state():
    state = parallel_state("fsdp", width=_WIDTH)
    torch.manual_seed(1 + dist.get_rank())
    return state | {"rng": tierctl.RNG(), "buffer": _buffer(0), "seen": 0}


def _step(state, step):
    batch = torch.randn(8, _WIDTH)
    state["optim"].zero_grad()
    loss = (state["model"](batch) - batch.sum(1, keepdim=True)).square().mean()
    loss.backward()
    state["optim"].step()
    if step % PIN_EVERY == 0:
        state["sched"].step()
    state["seen"] += int(state["buffer"][-1])
    if step % SAVE_EVERY == 0:
        state["buffer"] = _buffer(step)
    return f"{loss.item().hex()} {state['seen']}"


def _buffer(step):
    """Rank 0's spans several chunks, and in a pinned checkpoint several parts of an upload."""
    size = 8 if dist.get_rank() else 34 << 20 if step and step % PIN_EVERY == 0 else 2 << 20
    return np.frombuffer(np.random.default_rng(step).bytes(size), np.uint8).copy()


def _whole(state):
    return {key: gathered(state[key]) for key in ("model", "optim", "sched", "seen", "buffer")}
