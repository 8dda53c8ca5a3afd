"""Accelerate writes and reads its own checkpoint folders, and tierctl stores them on the tiers.

python examples/accelerate_save_dir.py configs/laptop.yaml      # or: accelerate launch ...
"""

import argparse
import hashlib

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn

import tierctl


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("policy", help="the run's YAML file")
    parser.add_argument("--steps", type=int, default=100)
    arguments = parser.parse_args()

    accelerator = Accelerator()
    set_seed(0, device_specific=True)
    model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Dropout(0.1), nn.Linear(256, 1))
    model, optim = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))

    with tierctl.Checkpointer(arguments.policy) as ckpt:
        with ckpt.restore_dir() as folder:
            if folder:
                accelerator.load_state(folder)
                accelerator.print(f"resumed step {ckpt.restored.step} from {ckpt.restored.tier}", flush=True)
        for step in range(ckpt.restored.step + 1 if ckpt.restored else 1, arguments.steps + 1):
            batch = torch.randn(32, 64, device=accelerator.device)
            loss = (model(batch) - batch.amax(1, keepdim=True)).square().mean()
            accelerator.backward(loss)
            optim.step()
            optim.zero_grad()
            accelerator.print(f"step {step} loss {loss.item()}", flush=True)
            if step % 10 == 0:
                with ckpt.save_dir(step, metrics={"loss": loss}) as folder:
                    accelerator.save_state(folder)

    weights = nn.utils.parameters_to_vector(model.parameters()).detach().cpu()
    accelerator.print(f"weights {hashlib.sha256(weights.numpy()).hexdigest()}")


if __name__ == "__main__":
    main()
