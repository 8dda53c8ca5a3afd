"""Has the ranks fork with Lightning imported."""

from support.frameworks import preload

preload("frameworks.lightning.job")
