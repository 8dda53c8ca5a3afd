"""Fine-tune distilgpt2 on a text. Stop it at any point; the same command resumes exactly.

pip install transformers
tierctl init run.yaml
python examples/finetune_distilgpt2.py run.yaml --text book.txt
torchrun --standalone --nproc-per-node 2 examples/finetune_distilgpt2.py run.yaml --text book.txt
"""

import argparse
import hashlib
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, get_cosine_schedule_with_warmup

import tierctl

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


class Batches(Dataset):
    """This rank's batch for each step, reshuffled in each epoch. It has no state to save."""

    def __init__(self, tokens: list[int], length: int, size: int) -> None:
        if len(tokens) < length * size * RANKS:
            raise SystemExit(f"the text has {len(tokens)} tokens, and one step takes {length * size * RANKS}")
        self.rows = torch.tensor(tokens[: len(tokens) // length * length]).view(-1, length)
        self.size = size

    def __getitem__(self, step: int) -> torch.Tensor:
        epoch, place = divmod((step - 1) * RANKS + RANK, len(self.rows) // self.size)
        order = torch.randperm(len(self.rows), generator=torch.Generator().manual_seed(epoch))
        return self.rows[order[place * self.size : (place + 1) * self.size]]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("policy", help="the run's YAML file")
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch-size", type=int, default=4, help="sequences for each rank")
    parser.add_argument("--length", type=int, default=128, help="tokens in a sequence")
    parser.add_argument("--workers", type=int, default=2, help="DataLoader workers for each rank")
    parser.add_argument("--save-at", type=int, nargs="+", default=[], help="steps to save besides those due")
    return parser.parse_args()


def init_distributed() -> torch.device:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if RANKS > 1:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    return device


def digest_of(model: torch.nn.Module) -> str:
    digest = hashlib.sha256()
    for parameter in model.parameters():
        digest.update(parameter.detach().cpu().flatten().view(torch.uint8).numpy())
    return digest.hexdigest()


def say(text: str) -> None:
    if RANK == 0:
        print(text, flush=True)


def main() -> None:
    arguments, device = parse_arguments(), init_distributed()
    text = arguments.text.read_text(encoding="utf-8") if arguments.text else "".join(topics.values())
    tokens = AutoTokenizer.from_pretrained(arguments.model)(text, verbose=False)["input_ids"]
    batches = Batches(tokens, arguments.length, arguments.batch_size)

    torch.manual_seed(RANK)
    model = AutoModelForCausalLM.from_pretrained(arguments.model).to(device).train()
    if RANKS > 1:
        # Without this flag, DDP reorders its buckets after a process's first step, so sums round differently.
        model = DistributedDataParallel(model, find_unused_parameters=True)
    optim = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    sched = get_cosine_schedule_with_warmup(optim, arguments.steps // 10, arguments.steps)
    state = {"model": model, "optim": optim, "sched": sched, "rng": tierctl.RNG()}

    with tierctl.Checkpointer(arguments.policy) as ckpt:
        if restored := ckpt.restore(state):
            say(f"resumed step {restored.step} from {restored.tier}")
        steps = range(restored.step + 1 if restored else 1, arguments.steps + 1)
        # The loader has its own generator, so that starting it does not advance the one that dropout uses.
        loader = DataLoader(
            batches,
            batch_size=None,
            sampler=steps,
            num_workers=arguments.workers,
            generator=torch.Generator(),
        )
        for step, batch in zip(steps, loader, strict=True):
            batch = batch.to(device)
            loss = model(batch, labels=batch).loss
            loss.backward()
            optim.step()
            sched.step()
            optim.zero_grad()
            say(f"step {step} loss {loss.item()}")
            if ckpt.due(step) or step in (*arguments.save_at, arguments.steps):
                ckpt.save(step, state, metrics={"loss": loss})
            if ckpt.stopping:
                break

    say(f"stopped after step {step}" if ckpt.stopping else f"weights {digest_of(model)}")
    if RANKS > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
