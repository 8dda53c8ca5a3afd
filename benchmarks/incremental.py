"""Compares saves of distilgpt2 with and without `save.incremental`: with LoRA, and with nothing frozen."""

from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics
from time import perf_counter
from typing import Any

import boto3
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import tierctl
from benchmarks import minio
from benchmarks.harness import Bench, Figures, Report, Table, Target, in_new_process, interleave, ms
from benchmarks.minio import BUCKET
from benchmarks.states import device, synchronize

MODEL = "distilbert/distilgpt2"
_KEPT = 10
_PLAIN, _INCREMENTAL = "plain", "incremental"


class _Training:
    """The model with AdamW. Its state has the whole model, also if only LoRA's matrices are trained."""

    def __init__(self, *, lora: bool) -> None:
        torch.manual_seed(0)
        model: Any = AutoModelForCausalLM.from_pretrained(MODEL)
        if lora:
            model = get_peft_model(model, LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True))
        self.model = model.to(device()).train()
        self.trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.optim = torch.optim.AdamW(self.trained, lr=1e-4, fused=True)
        self.state = {"model": self.model, "optim": self.optim}
        tokens = AutoTokenizer.from_pretrained(MODEL)(topics["assert"])["input_ids"]
        self._batch = torch.tensor([tokens[:16]], device=device())
        self.step()

    def step(self) -> None:
        self.optim.zero_grad()
        self.model(self._batch, labels=self._batch).loss.backward()
        self.optim.step()

    @property
    def least_bytes(self) -> int:
        """The size of the frozen parameters, and of the trained ones with their moments in each kept save."""
        frozen = [parameter for parameter in self.model.parameters() if not parameter.requires_grad]
        moments = [tensor for each in self.optim.state.values() for tensor in each.values()]
        return int(sum(t.nbytes for t in frozen) + _KEPT * sum(t.nbytes for t in self.trained + moments))


class _Run:
    """A run that saves to memory, and from there to one more tier."""

    def __init__(self, bench: Bench, name: str, tier: dict[str, Any]) -> None:
        policy = bench.policy(f"{tier['name']}-{name}")
        policy["save"]["incremental"] = name == _INCREMENTAL
        self.ckpt = tierctl.Checkpointer(policy | {"tiers": [policy["tiers"][0], tier]})
        self._tier, self._step = tier["name"], 0

    def time_save(self, state: dict[str, Any], train: Callable[[], object]) -> Figures:
        """Trains and saves. Returns the stall, and the time until the copy is sealed on the lower tier."""
        train()
        self._step += 1
        synchronize()
        began = perf_counter()
        handle = self.ckpt.save(self._step, state)
        stall = perf_counter() - began
        handle.wait(self._tier)
        durable = perf_counter() - began
        self.ckpt.wait()
        return stall, durable


def _compare(
    bench: Bench, tier: dict[str, Any], training: _Training, train: Callable[[], object], rounds: int
) -> dict[str, Figures]:
    """The medians of both runs, from their second saves on."""
    runs = {name: _Run(bench, name, tier) for name in (_PLAIN, _INCREMENTAL)}
    trials = {name: partial(run.time_save, training.state, train) for name, run in runs.items()}
    results = interleave(trials, rounds, warm_ups=1)
    for run in runs.values():
        run.ckpt.close()
    return results


def _lora(bench: Bench) -> tuple[dict[str, Figures], int]:
    """Returns the times and the bytes in the bucket of each run, and the least that those could be."""
    training = _Training(lora=True)
    with minio.serving(bench.disk / "minio") as endpoint:
        tier = {"name": "minio", "driver": "s3", "path": f"s3://{BUCKET}/ckpt", "endpoint_url": endpoint}
        rounds = max(_KEPT - 1, 3 * bench.rounds)
        results = _compare(bench, tier | {"keep": {"last": _KEPT}}, training, training.step, rounds)
        objects = boto3.resource("s3", endpoint_url=endpoint).Bucket(BUCKET).objects
        for name in results:
            results[name] += (sum(each.size for each in objects.filter(Prefix=f"ckpt/minio-{name}/")),)
    return results, training.least_bytes


def _nothing_frozen(bench: Bench) -> dict[str, Figures]:
    """Steps with the first gradients, which changes every tensor in a fraction of a backward pass's time."""
    training, (_, disk) = _Training(lora=False), bench.policy("")["tiers"]
    return _compare(bench, disk, training, training.optim.step, 12 * bench.rounds + 1)


def run(bench: Bench) -> Report:
    lora, least = in_new_process(_lora, bench)
    full = in_new_process(_nothing_frozen, bench)

    def ratio(results: dict[str, Figures], column: int) -> float:
        return results[_INCREMENTAL][column] / results[_PLAIN][column]

    rows = [
        [f"{case}, {name}", ms(stall), ms(durable), f"{stored[0] / 1e6:.0f}" if stored else ""]
        for case, results in (("LoRA to MinIO", lora), ("nothing frozen, to disk", full))
        for name, (stall, durable, *stored) in results.items()
    ]
    targets = [
        Target("ten LoRA checkpoints ÷ one base and ten trained sets", lora[_INCREMENTAL][2] / least, 1.05),
        Target("LoRA, save to sealed on MinIO, incremental ÷ plain", ratio(lora, 1), 0.3),
        Target("LoRA, stall, incremental ÷ plain", ratio(lora, 0), 1.1),
        Target("nothing frozen, stall, incremental ÷ plain", ratio(full, 0), 1.05),
        Target("nothing frozen, save to sealed on disk, incremental ÷ plain", ratio(full, 1), 1.05),
    ]
    return Report(Table(["", "training stalls, ms", "until durable, ms", "ten kept, MB"], rows), targets)
