# The policy of fsdp2_torchrun.py. As it is, it suits one machine. On a cluster, set CKPT_LOCAL to a folder on
# each node's own drive, and CKPT_SHARED to one that all nodes see.
run: fsdp2-example

save:
  every: 20 steps
  on_signal: SIGTERM            # torchrun passes it on to the ranks, and kills them 30 s later.
  grace: 25s                    # Must be less than those 30 s.

tiers:
  - name: host
    driver: memory
    path: ${CKPT_MEMORY:-/dev/shm/tierctl}

  - name: nvme
    driver: local
    path: ${CKPT_LOCAL:-/tmp/tierctl-local}
    replicas: 2                 # A second node stores each part too, so losing one node loses no data.
    keep: {last: 2}

  - name: shared
    driver: shared
    path: ${CKPT_SHARED:-/tmp/tierctl-shared}
    every: 100 steps            # It also takes the last checkpoint, and the one saved at a preemption.
    keep: {last: 3}
