"""Train a small Llama with torchtitan's Trainer. Stop it at any point; the same command resumes.

pip install "tierctl[torchtitan]"
tierctl init run.yaml
torchrun --standalone --nproc-per-node 2 examples/torchtitan_llama.py run.yaml
"""

import argparse
import hashlib
from dataclasses import dataclass
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

if not torch.cuda.is_available():
    import torchtitan_cpu  # noqa: F401

from torchtitan.components import data, optim
from torchtitan.components.data.text_datasets import TextProcessor
from torchtitan.components.loss import CrossEntropyLoss
from torchtitan.components.tokenizer import BaseTokenizer
from torchtitan.config import DebugConfig, TrainingConfig
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.models import llama3
from torchtitan.observability.logging import init_logger
from torchtitan.trainer import Trainer

from tierctl.integrations.torchtitan import TieredCheckpointManager

TOKENS_PER_STEP = 32


class PythonReference:
    """A data source with the paragraphs of Python's language reference."""

    def build(self) -> list[dict[str, str]]:
        return [{"text": paragraph} for paragraph in "".join(topics.values()).split("\n\n")]


class ByteTokenizer(BaseTokenizer):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseTokenizer.Config):
        pass

    def __init__(self, config: Config, tokenizer_path: str) -> None:
        super().__init__()

    def encode(self, text: str, **_: bool) -> list[int]:
        return [*text.encode()]

    def decode(self, tokens: list[int]) -> str:
        return bytes(tokens).decode(errors="replace")

    def get_vocab_size(self) -> int:
        return 256


def recipe(steps: int = 100, layers: int = 2) -> Trainer.Config:
    """Returns an ordinary torchtitan config, without a checkpointer."""
    parallelism, on_cpu = ParallelismConfig(), not torch.cuda.is_available()
    model = llama3.build_model_config("debugmodel", parallelism=parallelism, seq_len=TOKENS_PER_STEP)
    del model.layers[layers:]
    model.local_compile_regions = []
    paragraphs = data.SingleDatasetConfig(source=PythonReference(), processor=TextProcessor.Config())
    return Trainer.Config(
        model=model,
        parallelism=parallelism,
        tokenizer=ByteTokenizer.Config(),
        dataloader=data.GrainDataLoader.Config(dataset=data.ConcatThenSplitPackingConfig(dataset=paragraphs)),
        loss=CrossEntropyLoss.Config(global_vocab_size=model.vocab_size),
        optim=optim.Optim.Config(
            optimizer=optim.OptimizersContainer.Config(optimizers=[optim.AdamW.Config(pattern=".*")]),
            lr_scheduler=optim.LRSchedulersContainer.Config(warmup_steps=2),
        ),
        training=TrainingConfig(
            steps=steps,
            max_context_length=TOKENS_PER_STEP,
            num_tokens_per_microbatch_per_dp_rank=TOKENS_PER_STEP,
            mixed_precision_param="float32" if on_cpu else "bfloat16",
            disable_cuda_graphs=True,
        ),
        activation_remat=None,
        debug=DebugConfig(seed=0),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("policy", help="the run's YAML file")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--output", default="build/torchtitan", help="where the logs and the final model go")
    arguments = parser.parse_args()
    init_logger()

    config = recipe(arguments.steps)
    config.dump_folder = arguments.output
    config.checkpointer = TieredCheckpointManager.Config(policy=arguments.policy)
    trainer = config.build()
    try:
        trainer.train()
    finally:
        trainer.close()

    digest = hashlib.sha256()
    for weights in trainer.engine.model_parts[0].state_dict().values():
        digest.update((weights.full_tensor() if isinstance(weights, DTensor) else weights).cpu().numpy())
    if dist.get_rank() == 0:
        if restored := trainer.engine.checkpointer.ckpt.restored:
            print(f"resumed step {restored.step} from {restored.tier}")
        print(f"weights {digest.hexdigest()}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
