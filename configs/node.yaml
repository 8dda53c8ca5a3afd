# A policy for one GPU server with a local NVMe drive, a network file system and an S3 bucket.
# Set the run's name, the paths and the bucket, then run
#   tierctl -c node.yaml check
run: my-run                     # Names the folder on every tier. A new name starts a new run.
timezone: UTC                   # The time zone of the calendar keep rules, such as Europe/Paris.

save:
  every: 15m                    # How often ckpt.due(step) is true; or "500 steps".

tiers:                          # Fastest first. Remove any that you do not have.
  # A save returns once the state is in memory, where it survives a crash of the trainer.
  - name: host
    driver: memory
    path: /dev/shm/tierctl
    capacity: 200GB             # Two checkpoints of a 7B model with AdamW, at 14 bytes a parameter.

  # Survives a reboot.
  - name: nvme
    driver: local
    path: /local/ckpt
    keep: {last: 2}

  # Survives the loss of the server. As the first shared tier, it also holds the run's pins.
  - name: nfs
    driver: shared
    path: ${CKPT_SHARED:-/mnt/shared/ckpt}    # The variable if it is set, or else the default.
    every: 1h                   # Takes the first checkpoint of each hour, and every pinned or best one.
    keep:                       # A copy is kept if any rule keeps it.
      last: 3
      best:
        metric: val_loss        # From ckpt.save(..., metrics=...), or later from "tierctl annotate".
        mode: min
        count: 2

  # Survives the loss of the site. Credentials come from the AWS variables or ~/.aws, never from here.
  - name: archive
    driver: s3
    path: s3://my-bucket/ckpt
    # endpoint_url: https://s3.example.com    # For MinIO, Ceph and other S3-compatible stores.
    keep:
      daily: 7                  # One upload a day, while training runs.
      weekly: 8
