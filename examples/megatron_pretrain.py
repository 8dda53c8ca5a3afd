"""Train a small GPT with Megatron's own loop, `pretrain`: on GPUs with NCCL, or else on the CPU with gloo.

    torchrun --standalone --nproc-per-node 2 examples/megatron_pretrain.py --policy run.yaml

Stop it at any point; the same command resumes exactly. It takes Megatron's arguments, so it also resumes with
`--tensor-model-parallel-size 2` or `--pipeline-model-parallel-size 2`.
"""

import sys

import megatron_on_cpu  # noqa: F401
import torch
from megatron.core.enums import ModelType
from megatron.training import get_args, pretrain
from megatron.training.argument_utils import gpt_config_from_args, pretrain_cfg_container_from_args
from megatron.training.arguments import parse_and_validate_args
from megatron.training.global_vars import set_run_config

from tierctl.integrations.megatron import TieredCallback

DEFAULTS = """
    --num-layers 2 --hidden-size 32 --num-attention-heads 4 --seq-length 8 --max-position-embeddings 8
    --swiglu --bf16 --use-distributed-optimizer --lr 1e-2 --lr-decay-style cosine --lr-decay-iters 100
    --micro-batch-size 2 --global-batch-size 4 --train-iters 100 --log-interval 1 --eval-iters 0
    --tokenizer-type NullTokenizer --vocab-size 50 --make-vocab-size-divisible-by 8 --num-workers 0
    --transformer-impl local --no-persist-layer-norm --no-gradient-accumulation-fusion
    --no-masked-softmax-fusion --no-rope-fusion --no-one-logger
"""
ON_CPU = "--distributed-backend gloo --use-cpu-initialization"


def datasets(sizes: list[int]) -> tuple[torch.Tensor, None, None]:
    """Returns random tokens for training, and nothing for validation and testing."""
    args, generator = get_args(), torch.Generator().manual_seed(0)
    return torch.randint(args.vocab_size, (sizes[0], args.seq_length + 1), generator=generator), None, None


def forward_step(batches, model):
    tokens = next(batches).cuda()
    inputs, labels = tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()
    positions = torch.arange(inputs.shape[1], device=inputs.device).expand_as(inputs)
    return model(inputs, positions, None, labels=labels), loss_of


def loss_of(losses: torch.Tensor):
    return losses.mean(), {"lm loss": losses.detach().mean().view(1)}


def add_policy(parser):
    parser.add_argument("--policy", required=True, help="tierctl's policy file")
    return parser


def main() -> None:
    sys.argv[1:1] = DEFAULTS.split() + ([] if torch.cuda.is_available() else ON_CPU.split())
    args = parse_and_validate_args(add_policy)
    config = pretrain_cfg_container_from_args(args, gpt_config_from_args(args))
    set_run_config(config)
    datasets.is_distributed = True  # Every rank builds them.
    callbacks = [TieredCallback(args.policy)]
    pretrain(config, datasets, ModelType.encoder_or_decoder, forward_step, callbacks=callbacks)


if __name__ == "__main__":
    main()
