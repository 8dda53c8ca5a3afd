"""GPT-2 with random weights, for the frameworks that bring no model of their own."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel

from benchmarks.frameworks.common import SIZE


def new_model() -> GPT2LMHeadModel:
    torch.manual_seed(0)
    sizes = {
        "n_layer": SIZE.layers,
        "n_embd": SIZE.width,
        "n_head": SIZE.heads,
        "vocab_size": SIZE.vocabulary,
    }
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def new_batch() -> torch.Tensor:
    return torch.randint(SIZE.vocabulary, (1, 16))
