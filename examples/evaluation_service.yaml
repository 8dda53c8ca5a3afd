# The policy of evaluation_service.py and of the job that it scores. On a cluster, set CKPT_LOCAL to a folder on
# each node's own drive, and CKPT_SHARED to one that the nodes and the service see.
run: evaluation-example

save:
  every: 20 steps

tiers:
  - name: nvme
    driver: local
    path: ${CKPT_LOCAL:-/tmp/tierctl-local}
    keep: {last: 2}

  - name: shared
    driver: shared
    path: ${CKPT_SHARED:-/tmp/tierctl-shared}
    keep:
      last: 1
      best:
        metric: val_loss
        mode: min
        wait: 7d                # The tier takes every checkpoint, and keeps it this long unless it is scored.
