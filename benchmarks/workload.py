"""The state that is saved: GPT-2 (124M) with AdamW after 40 steps on real text, on a GPU if there is one."""

import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

from benchmarks.states import State, device, state_dicts

MODEL = "openai-community/gpt2"
CACHE = Path(__file__).resolve().parents[1] / "build" / "gpt2-adamw.pt"
TOKENS_PER_STEP = 64


class Training:
    def __init__(self, model: GPT2LMHeadModel, text: torch.Tensor) -> None:
        self.model = model.to(device()).train()
        self.optim = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
        self.state: State = {"model": self.model, "optim": self.optim}
        self.text = text.to(device())

    @staticmethod
    def prepare() -> None:
        """Downloads the model, trains it and writes it to `CACHE`, unless that file exists."""
        if not CACHE.exists():
            _prepare()

    @classmethod
    def load(cls) -> "Training":
        cls.prepare()
        saved = torch.load(CACHE)
        with torch.device("meta"):
            model = GPT2LMHeadModel(GPT2Config())
        model.load_state_dict(saved["model"], assign=True)
        model.tie_weights()
        training = cls(model, saved["text"])
        training.optim.load_state_dict(saved["optim"])
        return training

    def forward_and_backward(self) -> None:
        start = int(torch.randint(len(self.text) - TOKENS_PER_STEP, ()))
        batch = self.text[None, start : start + TOKENS_PER_STEP]
        self.optim.zero_grad()
        self.model(batch, labels=batch).loss.backward()

    def step(self) -> None:
        self.forward_and_backward()
        self.optim.step()


def _prepare() -> None:
    torch.manual_seed(0)
    text = AutoTokenizer.from_pretrained(MODEL)("".join(topics.values()), verbose=False)["input_ids"]
    training = Training(GPT2LMHeadModel.from_pretrained(MODEL), torch.tensor(text))
    for _ in range(40):
        training.step()
    CACHE.parent.mkdir(exist_ok=True)
    torch.save(state_dicts(training.state) | {"text": training.text.cpu()}, f"{CACHE}.tmp")
    os.rename(f"{CACHE}.tmp", CACHE)
