"""Train a small transformer with FSDP2: on GPUs with NCCL, or else on the CPU with gloo.

    torchrun --standalone --nproc-per-node 2 examples/fsdp2_torchrun.py examples/fsdp2_torchrun.yaml

Stop it at any point; the same command resumes exactly. With another number of ranks it resumes
from the same weights and optimizer state. requeue.sbatch runs it on several nodes.

With --max-restarts, set TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1. Otherwise torchrun keeps its store, in which
restarted ranks can find the addresses of the dead ones and fail in init_process_group.
"""

import argparse
import hashlib
import os

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import tierctl

VOCABULARY, LENGTH, BATCH = 64, 16, 8


def init_distributed() -> torch.device:
    if not torch.cuda.is_available():
        dist.init_process_group("gloo")
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    return device


def new_model(width: int) -> nn.Sequential:
    torch.manual_seed(0)
    blocks = [nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True) for _ in range(2)]
    head = nn.Flatten(0, 1), nn.Linear(width, VOCABULARY)
    return nn.Sequential(nn.Embedding(VOCABULARY, width), *blocks, *head)


def sharded_model(device: torch.device, width: int) -> nn.Module:
    model = new_model(width)
    blocks = [layer for layer in model if isinstance(layer, nn.TransformerEncoderLayer)]
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh)
    torch.manual_seed(1 + dist.get_rank())  # Each rank has its own data and dropout.
    return model


def loss_of(model: nn.Module, device: torch.device) -> Tensor:
    """Returns the loss on a random batch. The task is to add each row's smallest token to all its tokens."""
    tokens = torch.randint(VOCABULARY, (BATCH, LENGTH), device=device)
    targets = (tokens + tokens.amin(1, keepdim=True)) % VOCABULARY
    return nn.functional.cross_entropy(model(tokens), targets.flatten())


def digest_of(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for weights in model.state_dict().values():
        digest.update(weights.full_tensor().cpu().numpy())
    return digest.hexdigest()


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("policy", help="the run's YAML file")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--width", type=int, default=64, help="a multiple of 4")
    arguments = parser.parse_args()

    device = init_distributed()
    model = sharded_model(device, arguments.width)
    optim = torch.optim.AdamW(model.parameters(), lr=3e-3)
    sched = torch.optim.lr_scheduler.CosineAnnealingLR(optim, arguments.steps)
    state = {"model": model, "optim": optim, "sched": sched, "rng": tierctl.RNG()}

    # Every rank makes the same calls. None of them is for rank 0 alone.
    with tierctl.Checkpointer(arguments.policy) as ckpt:
        if restored := ckpt.restore(state):
            say(f"resumed step {restored.step} from {restored.tier}")
        for step in range(restored.step + 1 if restored else 1, arguments.steps + 1):
            loss = loss_of(model, device)
            loss.backward()
            optim.step()
            sched.step()
            optim.zero_grad()
            say(f"step {step} loss {loss.item()}")
            if ckpt.due(step) or step == arguments.steps:
                ckpt.save(step, state, metrics={"loss": loss})
            if ckpt.stopping:
                break
        # Compute this inside the block: gloo can abort a process that exits right after a collective.
        outcome = f"stopped after step {step}" if ckpt.stopping else f"weights {digest_of(model)}"

    say(outcome)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
