"""The example's recipe in torchtitan's Trainer, and the names that the programs of ranks use."""

import os
import sys
import time
from types import SimpleNamespace

from support.parallel import gathered
from support.torchrun import EXAMPLES

sys.path.append(str(EXAMPLES))

from torchtitan_llama import TieredCheckpointManager, recipe

# isort: split
import torchtitan.trainer
from torchtitan.components.checkpointer import CheckpointManager  # noqa: F401
from torchtitan.components.optim import EMA

# Rank 0 would sleep for two seconds after each training.
torchtitan.trainer.time = SimpleNamespace(perf_counter=time.perf_counter, sleep=lambda _: None)


def output_of(policy):
    return os.path.join(os.path.dirname(policy), "output")


def new_config(policy, steps=6, seed=0, layers=1, ema=False, **options):
    config = recipe(steps, layers)
    config.dump_folder, config.debug.seed = output_of(policy), seed
    config.optim.lr_scheduler.total_steps = 10  # Otherwise the rates would depend on `steps`.
    config.optim.ema = EMA.Config(decays=[0.5]) if ema else None
    options = {"last_save_model_only": False} | options
    config.checkpointer = TieredCheckpointManager.Config(policy=policy, **options)
    return config


def trained(config, after_step=lambda step, engine: None):
    """Trains and closes as torchtitan's entry point does, and returns the trainer's engine."""
    trainer = config.build()
    engine = trainer.engine
    engine.step_profiler = lambda: after_step(engine.num_completed_steps, engine)  # It follows the save.
    try:
        trainer.train()
    except Exception:
        trainer.close()
        raise
    trainer.close()
    return engine


def restored_by(engine):
    restored = engine.checkpointer.ckpt.restored
    return restored and (restored.step, restored.tier)


def moments_of(container):
    """Returns the state of each parameter by name, from torch's optimizers themselves."""
    return {
        name: gathered(dict(sorted(optimizer.state[parameter].items())))
        for optimizer in container
        for group in optimizer.param_groups
        for name, parameter in zip(group["param_names"], group["params"], strict=True)
    }


def whole_state(engine):
    """Returns unsharded copies of what training has changed. All ranks call it."""
    return {
        "weights": gathered(dict(engine.model_parts[0].named_parameters())),
        "moments": moments_of(engine.optim.optimizers),
        "averages": moments_of(engine.optim.ema or ()),
        "rates": [optimizer.param_groups[0]["lr"] for optimizer in engine.optim.optimizers],
        "step": engine.num_completed_steps,
        "tokens": engine.ntokens_seen,
    }
