"""Measures how long a ModelCheckpoint stalls Lightning's training, with and without tierctl."""

import logging
import statistics
import warnings
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from benchmarks.harness import Bench, Figures, Report, Table, Target, in_new_process, interleave, ms
from benchmarks.states import synchronize
from benchmarks.workload import TOKENS_PER_STEP, Training
from tierctl.integrations.lightning import TieredCheckpoint

PLAIN, TIERED = "Lightning's ModelCheckpoint", "tierctl's TieredCheckpoint"
EPOCHS, STEPS_PER_EPOCH = 5, 3


class Module(lightning.LightningModule):
    def __init__(self, training: Training) -> None:
        super().__init__()
        self.model, self.optim = training.model, training.optim
        self.stalls: list[float] = []

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return self.model(batch, labels=batch).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.optim

    # Lightning calls the checkpoint callbacks between this hook and one of the next two.
    def on_train_epoch_end(self) -> None:
        synchronize()
        self._began = perf_counter()

    def on_train_epoch_start(self) -> None:
        if self.current_epoch:
            self.on_train_end()

    def on_train_end(self) -> None:
        self.stalls.append(perf_counter() - self._began)


def _fit(name: str, bench: Bench) -> Figures:
    """Runs a job that saves after each epoch. Returns the first stall, and the median of the later ones."""
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    training = Training.load()
    with (
        TemporaryDirectory(dir=bench.disk) as disk,
        TemporaryDirectory(dir=bench.memory) as memory,
    ):
        policy = Bench(Path(disk), Path(memory), 1).policy("lightning")
        trainer = lightning.Trainer(
            callbacks=[TieredCheckpoint(policy) if name == TIERED else ModelCheckpoint(disk)],
            max_epochs=EPOCHS,
            devices=1,
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        batches = training.text[: STEPS_PER_EPOCH * TOKENS_PER_STEP].view(STEPS_PER_EPOCH, 1, -1)
        trainer.fit(module := Module(training), DataLoader(batches, batch_size=None))
    return module.stalls[0], statistics.median(module.stalls[1:])


def run(bench: Bench) -> Report:
    Training.prepare()
    trials = {name: partial(in_new_process, _fit, name, bench) for name in (PLAIN, TIERED)}
    results = interleave(trials, bench.few_rounds)
    rows = [[name, *map(ms, figures)] for name, figures in results.items()]
    target = Target("Lightning's stall with tierctl ÷ without", results[TIERED][1] / results[PLAIN][1], 0.5)
    return Report(Table(["", "stall of the first save, ms", "of later ones, ms"], rows), [target])
