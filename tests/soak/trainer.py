"""The program of each rank: FSDP2 training that stops at the allowed step and records its events."""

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
NAN_METRIC = "poisoned"
"""A metric of the checkpoints saved after a NaN, by which the scanner recognises them."""
COMPARED = ["model", "frozen", "optim", "sched", "seen", "buffer"]
"""The keys of the state that are compared with the control run's."""
_WIDTH = 32


def score_of(step):
    return int(hashlib.sha256(str(step).encode()).hexdigest()[:6], 16) / step


def digest_of(value):
    """Returns a digest of plain data and unsharded tensors."""
    if isinstance(value, dict):
        value = sorted((str(key), digest_of(item)) for key, item in value.items())
    elif isinstance(value, list | tuple):
        value = [digest_of(item) for item in value]
    data = bits(value) if isinstance(value, torch.Tensor | np.ndarray) else repr(value).encode()
    return hashlib.sha256(data).hexdigest()[:16]


def train(policy, folder, job, steps):
    """Runs one rank of job number `job`, and appends its events to a file in `folder`."""
    folder, rank = Path(folder), dist.get_rank()
    os.setpgid(0, 0)  # As under torchrun, which signals each rank's whole group.
    os.dup2(os.open(folder / f"{job}.log", os.O_WRONLY | os.O_APPEND), 2)  # The movers inherit it.
    logging.getLogger("tierctl").handlers = [logging.StreamHandler()]
    with open(folder / f"{job}-{rank}.events", "a", buffering=1) as events:

        def record(**event):
            events.write(json.dumps(event) + "\n")

        try:
            with tierctl.Checkpointer(policy) as ckpt:
                _train(ckpt, folder, job, steps, record)
        except Exception as error:
            record(error=traceback.format_exc(), is_tierctl_error=isinstance(error, tierctl.Error))
            os._exit(1)


def control(steps, saved):
    """Trains without tierctl. Returns this rank's losses, and digests of the state at the `saved` steps."""
    state, losses, digests = _new_state(), {}, {}
    for step, offset in _batches(1, steps, workers=0):
        losses[step] = _step(state, step, offset)
        if step in saved:
            digests[step] = digest_of(_gathered_state(state))
    return losses, digests


def _train(ckpt, folder, job, steps, record):
    state, has_nan = _new_state(), False
    restored = ckpt.restore(state)
    batches = _batches(restored.step + 1 if restored else 1, steps, workers=1)
    record(
        restored=restored.step if restored else 0,
        id=restored and restored.id,
        tier=restored and restored.tier,
    )
    for step, offset in batches:
        _wait_until_allowed(folder, job, step)
        if not has_nan and (has_nan := _any_rank_sees(folder / f"{job}.diverge")):
            _insert_nan(state["model"], step)
        loss = _step(state, step, offset)
        if ckpt.due(step):
            # After a NaN the score is the best ever, so that a careless `best` rule would prefer it.
            metrics = {"score": -1, NAN_METRIC: 1} if has_nan else {"score": score_of(step)}
            ckpt.save(step, state, metrics, None if step % PIN_EVERY else f"v{step}")
        record(step=step, loss=None if has_nan else loss)
        if ckpt.stopping:
            record(stopped=step)
            return
    record(digest=digest_of(_gathered_state(state)))


def _wait_until_allowed(folder, job, step):
    """Waits until the runner allows this step. A preempted job continues, to reach its next `due`."""
    limit, preempted = folder / "allowed", folder / f"{job}.preempted"
    wait_for(
        lambda: int(limit.read_text()) >= step or preempted.exists(),
        "the next step to be allowed",
        timeout=600,
    )


def _any_rank_sees(flag_file):
    """Whether the file exists for any rank, so that all ranks act at the same step."""
    dist.all_reduce(seen := torch.tensor(int(flag_file.exists())))
    return bool(seen)


def _insert_nan(model, step):
    """Sets one value on one rank to NaN. The next step spreads it."""
    if dist.get_rank() == step % dist.get_world_size():
        next(model.parameters()).detach().to_local()[0, 0] = torch.nan


def _batches(first, last, workers):
    """Starts a DataLoader that yields each step with an offset for its batch."""
    items = [(step, step % 7 / 7) for step in range(first, last + 1)]
    start = "fork" if workers else None  # These ranks come from a fork server, and would start one too.
    return iter(
        DataLoader(
            items, None, num_workers=workers, multiprocessing_context=start, generator=torch.Generator()
        )
    )


def _new_state():
    state = parallel_state("fsdp", width=_WIDTH)
    state["frozen"] = torch.nn.Linear(600, 600).requires_grad_(False)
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
    """Returns random bytes. Rank 0's span several chunks, and when pinned several parts of an upload."""
    size = 8 if dist.get_rank() else 34 << 20 if step and step % PIN_EVERY == 0 else 2 << 20
    return np.frombuffer(np.random.default_rng(step).bytes(size), np.uint8).copy()


def _gathered_state(state):
    return {key: gathered(state[key]) for key in COMPARED}
