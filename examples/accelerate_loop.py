"""Trains with Accelerate, and resumes where it stopped, also in the middle of an epoch. It needs torchdata.

python examples/accelerate_loop.py configs/laptop.yaml      # or: accelerate launch ...
"""

import argparse
import itertools

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader

import tierctl


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("policy", help="the run's YAML file")
    parser.add_argument("--steps", type=int, default=100)
    arguments = parser.parse_args()

    resumable = DataLoaderConfiguration(use_stateful_dataloader=True, use_seedable_sampler=True)
    accelerator = Accelerator(dataloader_config=resumable)
    set_seed(0)
    model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Dropout(0.1), nn.Linear(256, 1))
    optim = torch.optim.AdamW(model.parameters())
    sched = torch.optim.lr_scheduler.ExponentialLR(optim, 0.999)
    loader = DataLoader(torch.randn(512, 64), 32, shuffle=True)
    model, optim, sched, loader = accelerator.prepare(model, optim, sched, loader)

    with tierctl.Checkpointer(arguments.policy) as ckpt:
        state = {"accelerator": accelerator}
        restored = ckpt.restore(state)
        if restored:
            accelerator.print(f"resumed step {restored.step} from {restored.tier}", flush=True)
        batches = (batch for _ in itertools.count() for batch in loader)
        for step in range(restored.step + 1 if restored else 1, arguments.steps + 1):
            batch = next(batches)
            loss = (model(batch) - batch.amax(1, keepdim=True)).square().mean()
            accelerator.backward(loss)
            optim.step()
            sched.step()
            optim.zero_grad()
            accelerator.print(f"step {step} loss {loss.item()}", flush=True)
            if ckpt.due(step) or step == arguments.steps:
                ckpt.save(step, state, metrics={"loss": loss})
            if ckpt.stopping:
                break


if __name__ == "__main__":
    main()
