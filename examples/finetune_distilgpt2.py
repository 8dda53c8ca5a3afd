"""Fine-tune distilgpt2 on a text. Stop it at any point; the same command goes on exactly where it was.

pip install transformers
tierctl init run.yaml
python examples/finetune_distilgpt2.py run.yaml --text book.txt
"""

import argparse
import hashlib
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, get_cosine_schedule_with_warmup

import tierctl


class Batches:
    """Shuffled anew in each epoch. Any object with these two state methods can be saved."""

    def __init__(self, tokens: list[int], length: int, size: int) -> None:
        if len(tokens) < length * size:
            raise SystemExit(f"the text has {len(tokens)} tokens, and one batch takes {length * size}")
        self.rows = torch.tensor(tokens[: len(tokens) // length * length]).view(-1, length)
        self.size = size
        self.taken = 0

    def __next__(self) -> torch.Tensor:
        epoch, place = divmod(self.taken, len(self.rows) // self.size)
        order = torch.randperm(len(self.rows), generator=torch.Generator().manual_seed(epoch))
        self.taken += 1
        return self.rows[order[place * self.size : (place + 1) * self.size]]

    def state_dict(self) -> dict[str, int]:
        return {"taken": self.taken}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.taken = state["taken"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("policy", help="the run's YAML file")
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--length", type=int, default=128, help="tokens in a sequence")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    text = arguments.text.read_text(encoding="utf-8") if arguments.text else "".join(topics.values())
    tokens = AutoTokenizer.from_pretrained(arguments.model)(text, verbose=False)["input_ids"]

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(arguments.model).to(device).train()
    optim = torch.optim.AdamW(model.parameters(), lr=5e-5)
    sched = get_cosine_schedule_with_warmup(optim, arguments.steps // 10, arguments.steps)
    batches = Batches(tokens, arguments.length, arguments.batch_size)
    state = {"model": model, "optim": optim, "sched": sched, "batches": batches, "rng": tierctl.RNG()}

    with tierctl.Checkpointer(arguments.policy) as ckpt:
        if restored := ckpt.restore(state):
            print(f"resumed step {restored.step} from {restored.tier}", flush=True)
        for step in range(restored.step + 1 if restored else 1, arguments.steps + 1):
            batch = next(batches).to(device)
            loss = model(batch, labels=batch).loss
            loss.backward()
            optim.step()
            sched.step()
            optim.zero_grad()
            print(f"step {step} loss {loss.item()}", flush=True)
            if ckpt.due(step) or step == arguments.steps:
                ckpt.save(step, state, metrics={"loss": loss})

    digest = hashlib.sha256()
    for parameter in model.parameters():
        digest.update(parameter.detach().cpu().flatten().view(torch.uint8).numpy())
    print(f"weights {digest.hexdigest()}")


if __name__ == "__main__":
    main()
