"""Trains a model that FSDP2 shards under Lightning. Each rank saves and restores its own shards.

python examples/lightning_sharded.py configs/laptop.yaml [--devices 2]

Stop it and start it again, also with another number of devices.
"""

import argparse

import lightning
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from tierctl.integrations.lightning import TieredCheckpoint


class Maximum(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Dropout(0.1), nn.Linear(256, 2))

    def configure_model(self) -> None:
        fully_shard(self.layers, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        loss = (self.layers(batch) - batch.topk(2).values).square().mean()
        self.log("loss", loss, sync_dist=True)
        return loss

    def on_train_epoch_end(self) -> None:
        self.print(
            f"step {self.global_step} loss {self.trainer.callback_metrics['loss'].item()!r}", flush=True
        )

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("policy", help="the run's YAML file")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--devices", type=int, default=2)
    arguments = parser.parse_args()

    lightning.seed_everything(0)
    trainer = lightning.Trainer(
        callbacks=[TieredCheckpoint(arguments.policy)],
        strategy=ModelParallelStrategy(data_parallel_size=arguments.devices, tensor_parallel_size=1),
        devices=arguments.devices,
        max_epochs=arguments.epochs,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Maximum(), DataLoader(torch.randn(512, 64), 32, shuffle=True), ckpt_path="last")


if __name__ == "__main__":
    main()
