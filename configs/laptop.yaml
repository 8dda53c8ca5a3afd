# A policy for one machine with one disk. Copy this file next to your training script, then run
#   tierctl -c laptop.yaml check
run: my-run                     # Names the folder on every tier. A new name starts a new run.

save:
  every: 10m                    # How often ckpt.due(step) is true; or "500 steps".

tiers:                          # Fastest first.
  # A save returns once the state is in memory, where it survives a crash of the trainer.
  # If /dev/shm is too small for a checkpoint, remove this tier. Saves then go straight to disk.
  - name: host
    driver: memory
    path: /dev/shm/tierctl
    capacity: 4GB               # Room for two checkpoints lets a save start while the last one is copied.

  - name: disk
    driver: local
    path: checkpoints           # Relative to this file. ~ and ${VAR} work too.
    keep:                       # A copy is kept if any rule keeps it.
      last: 3
      daily: 7                  # One for each of the last 7 days that have a checkpoint.
      best:                     # Uses the metrics of ckpt.save(step, state, metrics={"val_loss": ...}).
        metric: val_loss
        mode: min
