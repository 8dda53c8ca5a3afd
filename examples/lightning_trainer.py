"""Trains a small language model on Python's documentation with Lightning, and resumes where it stopped.

python examples/lightning_trainer.py configs/laptop.yaml [--devices 2]

Without a policy, it runs on plain Lightning and saves nothing.
"""

import argparse
import hashlib
from pydoc_data.topics import topics

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader

from tierctl.integrations.lightning import TieredCheckpoint

CONTEXT = 16


class NextByte(lightning.LightningModule):
    def __init__(self, width: int = 128, lr: float = 3e-3) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(
            nn.Embedding(256, 16),
            nn.Flatten(),
            nn.Linear(16 * CONTEXT, width),
            nn.GELU(),
            nn.Dropout(0.1),
            nn.Linear(width, 256),
        )

    def loss(self, batch: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(self.layers(batch[:, :-1]), batch[:, -1])

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return self.loss(batch)

    def validation_step(self, batch: torch.Tensor) -> None:
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def on_train_epoch_end(self) -> None:
        loss = self.trainer.callback_metrics["val_loss"].item()
        self.print(f"step {self.global_step} val_loss {loss!r}", flush=True)

    def configure_optimizers(self):
        optim = torch.optim.AdamW(self.parameters(), self.hparams.lr)
        return [optim], [torch.optim.lr_scheduler.ExponentialLR(optim, 0.9)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("policy", nargs="?")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--devices", type=int, default=1)
    arguments = parser.parse_args()

    lightning.seed_everything(0)
    text = torch.tensor(list("".join(topics.values()).encode()[:100_000]))
    windows = text.unfold(0, CONTEXT + 1, CONTEXT + 1)
    train, valid = DataLoader(windows[:5120], 128, shuffle=True), DataLoader(windows[5120:5632], 256)
    model = NextByte()

    trainer = lightning.Trainer(
        callbacks=[TieredCheckpoint(arguments.policy)] if arguments.policy else [],
        enable_checkpointing=bool(arguments.policy),
        max_epochs=arguments.epochs,
        devices=arguments.devices,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, train, valid, ckpt_path="last" if arguments.policy else None)

    weights = b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values())
    trainer.print(f"weights {hashlib.sha256(weights).hexdigest()}")


if __name__ == "__main__":
    main()
