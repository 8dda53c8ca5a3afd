"""Small models whose layers can be added, removed, renamed and resized, and their state by name."""

import torch
from torch import nn

from support.parallel import gathered
from tierctl.engine.state.flatten.wrappers import without_wrappers


class Layers(nn.ModuleDict):
    """Linear layers with 4 inputs, and embeddings. Every row of every layer gets a gradient."""

    def forward(self, batch):
        def output(layer):
            return layer(torch.arange(layer.num_embeddings) if isinstance(layer, nn.Embedding) else batch)

        return sum(output(layer).sub(1).square().mean() for layer in self.values())


def layers(seed, tied=False, **rows):
    """Returns a model with that many rows in each layer. With `tied`, "head" shares "embed"'s weight."""
    torch.manual_seed(seed)
    model = Layers({k: nn.Embedding(n, 4) if k == "embed" else nn.Linear(4, n) for k, n in rows.items()})
    if tied:
        model["head"].weight = model["embed"].weight
    return model


def state_of(model, optimizer=torch.optim.AdamW, **settings):
    return {"model": model, "optim": optimizer(model.parameters(), **settings)}


def fresh(**rows):
    return state_of(layers(1, **rows))


def trained(state=None, steps=2, **rows):
    state = state or state_of(layers(0, **rows))
    for step in range(steps):
        state["optim"].zero_grad()
        state["model"](torch.linspace(step, 3, 4)).backward()
        state["optim"].step()
    return state


def by_name(state):
    """Returns a copy of each parameter, under "value", with its optimizer state. All ranks call it."""
    optim = getattr(state["optim"], "optim", state["optim"])  # ZeRO's shard.
    named = state["model"].named_parameters()
    return {
        without_wrappers(name): gathered({"value": p.data, **optim.state.get(p, {})}) for name, p in named
    }


def moved(named, **new_names):
    """Returns the result of `by_name` with other names for some layers."""
    split = ((*name.split("."), entry) for name, entry in named.items())
    return {f"{new_names.get(layer, layer)}.{leaf}": entry for layer, leaf, entry in split}


def expected_after(saved, before):
    """Returns what `by_name` must give once `saved` is restored into `before`, under Adam."""

    def overlaid(old, new):
        if old.ndim:
            overlap = tuple(map(slice, map(min, old.shape, new.shape)))
            new[overlap] = old[overlap]
        return new if old.ndim else old

    def entry(name, value):
        starts = {key: value.clone() if key == "value" else torch.zeros_like(value) for key in saved[name]}
        return {key: overlaid(saved[name][key], start) for key, start in starts.items()}

    return {name: entry(name, old["value"]) if name in saved else old for name, old in before.items()}
