"""The demo's training job: a small transformer that learns the text of Python's language reference.

    python -m tierctl.tools.demo.trainer STEPS [POLICY HALT]

It prints its progress as lines of JSON. At step HALT it waits to be killed.
"""

import hashlib
import json
import sys
import time
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn

import tierctl

WIDTH, CONTEXT, BATCH = 128, 48, 8


class Transformer(nn.Module):
    """Predicts the next byte of a text."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, WIDTH)
        self.positions = nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 2)
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, text: Tensor) -> Any:
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        return self.head(self.layers(self.tokens(text) + self.positions, mask, is_causal=True))


class Training:
    """The model, its optimizer and its data. `state` is what a checkpoint holds."""

    def __init__(self, steps: int) -> None:
        torch.manual_seed(0)
        torch.set_num_threads(1)
        self.text = torch.frombuffer(bytearray("".join(topics.values()).encode()), dtype=torch.uint8).long()
        self.model = Transformer()
        self.optim = torch.optim.AdamW(self.model.parameters(), lr=3e-3)
        self.sched = torch.optim.lr_scheduler.CosineAnnealingLR(self.optim, steps)
        self.state = {"model": self.model, "optim": self.optim, "sched": self.sched, "rng": tierctl.RNG()}

    def step(self, step: int) -> float:
        starts = torch.randint(len(self.text) - CONTEXT - 1, (BATCH, 1))
        batch = self.text[starts + torch.arange(CONTEXT + 1)]
        loss = nn.functional.cross_entropy(self.model(batch[:, :-1]).transpose(1, 2), batch[:, 1:])
        self.optim.zero_grad()
        loss.backward()
        self.optim.step()
        self.sched.step()
        weights = nn.utils.parameters_to_vector(self.model.parameters()).detach().numpy()
        report(trained=step, loss=loss.item(), weights=hashlib.sha256(weights.data).hexdigest())
        return loss.item()


def report(**fields: object) -> None:
    print(json.dumps(fields), flush=True)


def train_without_saving(steps: int) -> None:
    training = Training(steps)
    for step in range(1, steps + 1):
        training.step(step)


def train(steps: int, policy: str, halt: int) -> None:
    training = Training(steps)
    with tierctl.Checkpointer(policy) as ckpt:
        if restored := ckpt.restore(training.state):
            report(restored=restored.step, tier=restored.tier)
        for step in range(restored.step + 1 if restored else 1, steps + 1):
            loss = training.step(step)
            if ckpt.due(step):
                started = time.perf_counter()
                handle = ckpt.save(step, training.state, metrics={"loss": loss})
                report(saved=step, loss=loss, stall=time.perf_counter() - started)
            if step == halt:
                handle.wait("host")
                report(halted=step)
                sys.stdin.read()


if __name__ == "__main__":
    if len(sys.argv) == 2:
        train_without_saving(int(sys.argv[1]))
    else:
        train(int(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
