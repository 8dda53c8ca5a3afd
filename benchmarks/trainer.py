"""Measures how long a save stalls the Hugging Face Trainer, with and without tierctl, in steady state."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

from benchmarks.harness import Bench, Figures, Report, Table, Target, in_new_process, interleave, ms
from benchmarks.states import synchronize
from benchmarks.workload import TOKENS_PER_STEP, Training
from tierctl.integrations.huggingface import TieredTrainer

PLAIN, TIERED = "Trainer", "tierctl: TieredTrainer"
SAVES, STEPS_PER_SAVE = 3, 3


class Stopwatch(TrainerCallback):
    """Records the time from the end of a step to the end of its save."""

    def __init__(self) -> None:
        self.stalls: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        synchronize()
        self._began = perf_counter()

    def on_save(self, *_: Any, **__: Any) -> None:
        self.stalls.append(perf_counter() - self._began)


def _stalls(bench: Bench, name: str) -> Figures:
    training, stopwatch = Training.load(), Stopwatch()
    rows = [{"input_ids": row, "labels": row} for row in training.text.cpu().split(TOKENS_PER_STEP)[:-1]]
    policy = bench.policy("trainer")
    new_trainer = Trainer if name == PLAIN else partial(TieredTrainer, tierctl_policy=policy)
    arguments = TrainingArguments(
        str(bench.disk / "output"),
        max_steps=SAVES * STEPS_PER_SAVE,
        save_steps=STEPS_PER_SAVE,
        per_device_train_batch_size=1,
        dataloader_pin_memory=False,
        disable_tqdm=True,
    )
    trainer = new_trainer(training.model, arguments, train_dataset=rows, callbacks=[stopwatch])
    trainer.remove_callback(PrinterCallback)
    del training
    trainer.train()
    first, *later = stopwatch.stalls
    return first, sum(later) / len(later)


def _trial(bench: Bench, name: str) -> Figures:
    with TemporaryDirectory(dir=bench.disk) as disk, TemporaryDirectory(dir=bench.memory) as memory:
        return in_new_process(_stalls, Bench(Path(disk), Path(memory), bench.rounds), name)


def run(bench: Bench) -> Report:
    in_new_process(Training.prepare)
    results = interleave({name: partial(_trial, bench, name) for name in (PLAIN, TIERED)}, bench.few_rounds)
    rows = [[name, *map(ms, figures)] for name, figures in results.items()]
    target = Target("TieredTrainer's stall ÷ the Trainer's", results[TIERED][1] / results[PLAIN][1], 0.5)
    return Report(Table(["", "first save, ms", "later saves, ms"], rows), [target])
