"""A tiny training run that depends on everything in its state, and exact comparison of states."""

import copy

import numpy as np
import torch

import tierctl


def new_state(seed=0, width=32):
    torch.manual_seed(seed)
    layers = [torch.nn.Linear(width, width), torch.nn.Dropout(0.1), torch.nn.Linear(width, 1)]
    model = torch.nn.Sequential(*layers)
    optim = torch.optim.AdamW(model.parameters(), lr=0.01)
    sched = torch.optim.lr_scheduler.ExponentialLR(optim, 0.99)
    return {"model": model, "optim": optim, "sched": sched, "rng": tierctl.RNG()}


def train(state, steps=1):
    """Trains that many steps, and returns the losses."""
    losses = []
    for _ in range(steps):
        batch = torch.randn(8, state["model"][0].in_features)
        loss = (state["model"](batch) - batch.sum(1, keepdim=True)).square().mean()
        state["optim"].zero_grad()
        loss.backward()
        state["optim"].step()
        state["sched"].step()
        losses.append(loss.item())
    return losses


def stepped_twice(state):
    """Trains a model with 64 inputs on a constant batch, and returns `frozen(state)`."""
    for _ in range(2):
        state["optim"].zero_grad()
        state["model"](torch.ones(2, 64)).square().sum().backward()
        state["optim"].step()
    return frozen(state)


def frozen(state):
    """Returns a deep copy, with each object replaced by its state dict."""
    return copy.deepcopy({k: v.state_dict() if hasattr(v, "state_dict") else v for k, v in state.items()})


def assert_same(actual, expected, path="state"):
    """Asserts that two states have the same types and the same bits."""
    assert type(actual) is type(expected), f"{path}: {type(actual)} is not {type(expected)}"
    if isinstance(expected, dict):
        assert list(actual) == list(expected), path
        for key in expected:
            assert_same(actual[key], expected[key], f"{path}.{key}")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), path
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, f"{path}.{index}")
    elif isinstance(expected, torch.Tensor | np.ndarray):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), path
        assert bits(actual) == bits(expected), f"{path} differs"
    else:
        assert actual == expected or repr(actual) == repr(expected), f"{path}: {actual!r} is not {expected!r}"


def bits(value):
    if isinstance(value, np.ndarray):
        return value.tobytes()
    flat = value.detach().cpu().resolve_conj().resolve_neg().contiguous().reshape(-1)
    return flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""


def filled(step, size=1000):
    """Returns a state whose every value is the step."""
    return {"weights": torch.full((size,), float(step)), "step": step}
