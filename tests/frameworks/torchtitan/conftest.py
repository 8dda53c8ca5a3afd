"""Has the ranks fork with torchtitan imported."""

from support.frameworks import preload

preload("frameworks.torchtitan.job", TORCHDYNAMO_DISABLE="1")
