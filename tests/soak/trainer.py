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
from torch.utils.data import DataLoader

import tierctl
from support.parallel import gathered, parallel_state
from support.training import bits
from support.waiting import wait_for

SAVE_EVERY, PIN_EVERY = 5, 100
POISONED = "poisoned"
"""A metric of the checkpoints saved after a NaN, by which the auditor knows them."""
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
    os.setpgid(0, 0)  # As under torchrun, which signals each rank's whole group.
    os.dup2(os.open(folder / f"{job}.log", os.O_WRONLY | os.O_APPEND), 2)  # The movers' too.
    logging.getLogger("tierctl").handlers = [logging.StreamHandler()]
    with open(folder / f"{job}-{rank}.events", "a", buffering=1) as events:

        def tell(**event):
            events.write(json.dumps(event) + "\n")

        try:
            with tierctl.Checkpointer(policy) as ckpt:
                _train(ckpt, folder, job, steps, tell)
        except Exception as error:
            tell(error=traceback.format_exc(), is_ours=isinstance(error, tierctl.Error))
            os._exit(1)


def control(steps, saved):
    """Without tierctl. This rank's loss at each step, and a digest of the whole state at the `saved` ones."""
    state, losses, digests = _new_state(), {}, {}
    for step, offset in _batches(1, steps, workers=0):
        losses[step] = _step(state, step, offset)
        if step in saved:
            digests[step] = digest_of(_whole(state))
    return losses, digests


def _train(ckpt, folder, job, steps, tell):
    state, is_poisoned = _new_state(), False
    restored = ckpt.restore(state)
    batches = _batches(restored.step + 1 if restored else 1, steps, workers=1)
    tell(
        restored=restored.step if restored else 0,
        id=restored and restored.id,
        tier=restored and restored.tier,
    )
    for step, offset in batches:
        _await_leave(folder, job, step)
        if not is_poisoned and (is_poisoned := _is_time_to_diverge(folder / f"{job}.diverge")):
            _poison(state["model"], step)
        loss = _step(state, step, offset)
        if ckpt.due(step):
            # After a NaN the score is the best ever, so that a careless `best` rule would prefer it.
            metrics = {"score": -1, POISONED: 1} if is_poisoned else {"score": score_of(step)}
            ckpt.save(step, state, metrics, None if step % PIN_EVERY else f"v{step}")
        tell(step=step, loss=None if is_poisoned else loss)
        if ckpt.stopping:
            tell(stopped=step)
            return
    tell(digest=digest_of(_whole(state)))


def _await_leave(folder, job, step):
    """A preempted job goes on at once, since it has to reach its next call of `due`."""
    allowed, preempted = folder / "allowed", folder / f"{job}.preempted"
    wait_for(lambda: int(allowed.read_text()) >= step or preempted.exists(), "leave to go on", timeout=600)


def _is_time_to_diverge(order):
    dist.all_reduce(seen := torch.tensor(int(order.exists())))
    return bool(seen)


def _poison(model, step):
    """One value on one rank. The next step spreads it."""
    if dist.get_rank() == step % dist.get_world_size():
        next(model.parameters()).detach().to_local()[0, 0] = torch.nan


def _batches(first, last, workers):
    """Starts the workers, which hand over each step with a number that goes into its batch."""
    items = [(step, step % 7 / 7) for step in range(first, last + 1)]
    start = "fork" if workers else None  # These ranks come from a fork server, and would start one too.
    return iter(
        DataLoader(
            items, None, num_workers=workers, multiprocessing_context=start, generator=torch.Generator()
        )
    )


def _new_state():
    state = parallel_state("fsdp", width=_WIDTH)
    torch.manual_seed(1 + dist.get_rank())
    return state | {"rng": tierctl.RNG(), "buffer": _buffer(0), "seen": 0}


def _step(state, step, offset):
    batch = torch.randn(8, _WIDTH) + offset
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
