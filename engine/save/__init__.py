"""Stages each checkpoint, and commits it across the ranks.

1. `request` validates the arguments, and `generation` checks that the job may save.
2. `saver` takes the snapshot into a slot of the memory pool, and `save` returns. `directory` takes the place
   of `saver` for `save_dir`.
3. `replica_comparison` finds the replicated tensors that differ between the ranks.
4. `commit` has every rank write its part to the tier that `coordinator` chose, and seals the copy.
   `divergence` decides whether the manifest records the checkpoint as diverged.
5. `commit` notifies the mover, which copies the checkpoint to the other tiers.
"""
