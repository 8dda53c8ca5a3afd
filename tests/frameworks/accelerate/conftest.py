"""Has the ranks fork with Accelerate imported."""

from support.frameworks import preload

preload("frameworks.accelerate.job", CUDA_VISIBLE_DEVICES="")
