"""Has the ranks fork with DeepSpeed imported."""

from support.frameworks import preload

preload("frameworks.deepspeed.job", DS_ACCELERATOR="cpu")
