"""Fine-tune distilgpt2 with the Hugging Face Trainer. Stop it at any point; the same command resumes.

pip install "tierctl[huggingface]"
tierctl init run.yaml
python examples/hf_trainer.py run.yaml --text book.txt
tierctl -c run.yaml export --to release
"""

import argparse
import hashlib
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
    default_data_collator,
)

from tierctl.integrations.huggingface import TieredTrainer


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("policy", nargs="?", help="the run's YAML file; without it, the plain Trainer runs")
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    parser.add_argument("--output", default="build/trainer", help="where the trained model goes")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--eval-steps", type=int, default=50)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--length", type=int, default=128, help="tokens in a sequence")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    text = arguments.text.read_text(encoding="utf-8") if arguments.text else "".join(topics.values())
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokens = tokenizer(text, verbose=False)["input_ids"]
    rows = [{"input_ids": row, "labels": row} for row in torch.tensor(tokens).split(arguments.length)[:-1]]
    if len(rows) < 2 * arguments.batch_size:
        raise SystemExit(f"the text has {len(tokens)} tokens, too few for two batches")

    new_trainer = partial(TieredTrainer, tierctl_policy=arguments.policy) if arguments.policy else Trainer
    trainer = new_trainer(
        model=AutoModelForCausalLM.from_pretrained(arguments.model),
        args=TrainingArguments(
            arguments.output,
            max_steps=arguments.steps,
            per_device_train_batch_size=arguments.batch_size,
            eval_strategy="steps",
            eval_steps=arguments.eval_steps,
            save_strategy="no",  # Only the policy decides when to save.
            logging_steps=1,
            disable_tqdm=True,
        ),
        processing_class=tokenizer,  # An export then has it.
        data_collator=default_data_collator,  # The rows need no padding, and GPT-2 has no token for it.
        train_dataset=rows[arguments.batch_size :],
        eval_dataset=rows[: arguments.batch_size],
    )
    trainer.train()
    trainer.save_model()

    if arguments.policy and trainer.restored:
        print(f"resumed step {trainer.restored.step} from {trainer.restored.tier}")
    digest = hashlib.sha256()
    for parameter in trainer.model.parameters():
        digest.update(parameter.detach().cpu().flatten().view(torch.uint8).numpy())
    print(f"weights {digest.hexdigest()}")


if __name__ == "__main__":
    main()
