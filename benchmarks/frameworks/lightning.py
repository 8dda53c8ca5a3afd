"""Compares TieredCheckpoint with the sharded checkpoints of ModelParallelStrategy."""

import logging
import warnings

import lightning
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from benchmarks.frameworks.common import Method, Methods, compare, in_folder
from benchmarks.frameworks.gpt2 import new_batch, new_model
from benchmarks.harness import Bench, Report
from benchmarks.ranks import RANKS
from tierctl.integrations.lightning import TieredCheckpoint


class Module(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = new_model()

    def configure_model(self) -> None:
        for part in (*self.model.transformer.h, self.model):
            fully_shard(part, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return self.model(batch, labels=batch).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-5)


def _set_up(bench: Bench) -> Methods:
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    tiered = TieredCheckpoint(bench.policy("run"))
    trainer = lightning.Trainer(
        callbacks=[tiered],
        strategy=ModelParallelStrategy(RANKS, 1),
        devices=RANKS,
        max_steps=1,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    # The timings are taken after `fit` has returned, so the trainer and the callback must stay as in a fit.
    trainer._teardown = tiered.teardown = lambda *_, **__: None
    trainer.fit(module := Module(), DataLoader([new_batch()] * RANKS, batch_size=None))
    load = trainer.strategy.load_checkpoint
    return Methods(
        weights=lambda: module.model.lm_head.weight.to_local(),
        own=in_folder(bench.disk / "own", trainer.save_checkpoint, load),
        tiered=Method(
            save=lambda _: tiered.save(trainer),
            load=lambda: load("tierctl://run/latest"),
            wait=lambda _: tiered._io._checkpointer.wait(),
            close=tiered._io.close,
        ),
    )


def run(bench: Bench) -> Report:
    return compare(bench, "Lightning ModelParallel", _set_up)
