# A policy for LoRA, or any run with a mostly frozen model. Each tier stores the frozen part once.
# Copy this file next to your training script, set the bucket, then run
#   tierctl -c finetune.yaml check
#   tierctl -c finetune.yaml size --params 8B --trainable 40M --optimizer adamw-mixed
run: my-finetune

save:
  every: 10m
  incremental: true             # Tensors that have not changed are stored and uploaded only once.

weights: [model]                # The keys of the state that keep_weights keeps. This is the default.

tiers:                          # Fastest first.
  - name: host
    driver: memory
    path: /dev/shm/tierctl
    capacity: 40GB              # Two checkpoints of an 8B model. In memory, each has its own frozen part.

  - name: disk
    driver: local
    path: checkpoints           # Relative to this file.
    keep: {last: 3}

  # All checkpoints on a tier share its copy of the frozen part, so keep a second tier to repair it from.
  - name: bucket
    driver: s3
    path: s3://my-bucket/ckpt   # Credentials come from the usual AWS variables or ~/.aws.
    keep: {last: 2}             # Whole checkpoints, from which training can resume.
    keep_weights:               # Weights without the optimizer's state, to evaluate and export.
      hourly: 48
      best: {metric: val_loss, mode: min, count: 3}
