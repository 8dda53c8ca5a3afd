"""Selects the checkpoint to restore, and falls back to another if it cannot be read.

1. `starting_point` decides between this run, a source run and a start from scratch. `standalone` takes its
   place for `tierctl.load`.
2. `loader` is the loop. On rank 0, `candidates` picks a checkpoint, and `read_plan` says where its parts are.
3. Every rank opens a reader and passes it to the target: `live_state` for `restore`, or `directory` for
   `restore_dir`. If a rank cannot read the checkpoint, all go back to 2.
"""
