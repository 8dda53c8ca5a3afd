"""The workload that the check saves: transformer layers with AdamW, of any size, on random input."""

import hashlib
import math
from time import perf_counter

import torch
from torch import nn

from benchmarks.gpu_check.settings import Settings
from benchmarks.states import State, device, state_dicts, synchronize, tensors_of

_BYTES_PER_PARAMETER = 12  # The weight and its two moments.


def transformer(width: int, layers: int) -> nn.Sequential:
    with device():
        heads = max(1, width // 128)
        blocks = [
            nn.TransformerEncoderLayer(width, heads, 4 * width, batch_first=True) for _ in range(layers)
        ]
    return nn.Sequential(*blocks)


class Training:
    """A model and optimizer with at least `settings.gigabytes` of state, after their first step."""

    def __init__(self, settings: Settings) -> None:
        width, batch = (128, (1, 16)) if settings.rehearsal else (2048, (8, 512))
        layers = math.ceil(settings.gigabytes * 1e9 / (12 * width**2 * _BYTES_PER_PARAMETER))
        self.model = transformer(width, layers)
        self.optim = torch.optim.AdamW(self.model.parameters(), lr=1e-5, fused=True)
        self.state: State = {"model": self.model, "optim": self.optim}
        self._input = torch.randn(*batch, width, device=device())
        self.step()

    def forward_and_backward(self) -> None:
        self.optim.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=self._input.is_cuda):
            self.model(self._input).square().mean().backward()

    def step(self) -> float:
        """Trains one step, and returns its duration in seconds."""
        began = perf_counter()
        self.forward_and_backward()
        self.optim.step()
        synchronize()
        return perf_counter() - began

    def tensors(self) -> list[torch.Tensor]:
        return list(tensors_of(state_dicts(self.state)).values())

    def digest(self) -> str:
        """Returns a digest of all tensors' bits. They are summed on the device, which is fast at any size."""
        sums = [tensor.view(torch.int32).sum().item() for tensor in self.tensors()]
        return hashlib.sha256(repr(sums).encode()).hexdigest()
