"""Has the ranks fork with DeepSpeed imported."""

import sys

from support.frameworks import preload

preload("frameworks.deepspeed.job", DS_ACCELERATOR="cpu", TORCH_EXTENSIONS_DIR=f"{sys.prefix}/extensions")
