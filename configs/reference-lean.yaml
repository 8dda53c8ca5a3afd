# reference.yaml with an archive of about 100 TB in place of 540 TB. Of a checkpoint's 7 TB, 1 TB is
# weights. The archive keeps those of every day, and a whole checkpoint of each of the last four weeks.
# Set the run's name, the paths and the bucket, then run
#   tierctl -c reference-lean.yaml check
run: reference-500b-lean
timezone: UTC                   # The time zone of the daily rule.
rto: 10m                        # Recovery time objective: "tierctl drill" fails if a restore takes longer.

save:
  every: 3m                     # Or auto, together with mtbf; "tierctl simulate --every" compares them.

weights: [model]                # The keys of the state that keep_weights keeps. This is the default.

tiers:                          # Fastest first.
  # Nearly every restart resumes from here, so /dev/shm must outlive the job's processes.
  - name: host
    driver: memory
    path: /dev/shm/tierctl
    replicas: 2                 # Another node has each share too, so a lost node costs minutes of work.
    capacity: 72GB              # On each node, two shares of three checkpoints: the last one, the one being
                                # saved, and one that a slow drain holds up. Normally 44 GB is in use.

  - name: nvme
    driver: local
    path: /local/ckpt
    every: 30m                  # 525 GB a day on each node: 0.14 drive writes per day of a 3.84 TB drive.
    keep: {last: 2}

  # Plan for 28 TB, which is three copies and the one being written, and up to 7 TB more for each
  # day that awaits archiving: what the archive wants of that day is held here until it has it.
  - name: lustre
    driver: lustre              # Stripes each part by its size, unless you set stripe_count and stripe_size.
    path: /lustre/proj/ckpt
    every: 1h
    keep: {last: 3}

  # Filled by "tierctl -c reference-lean.yaml archive". Run that every night, soon after midnight in
  # the time zone above. It catches up on missed nights, and also archives the job's last checkpoint.
  - name: archive
    driver: s3
    path: s3://my-bucket/ckpt   # Credentials come from the usual AWS variables or ~/.aws.
    promote: nightly
    training_access: false      # Only the nightly job needs a route and credentials to the bucket.
    rto: 2h
    keep: {weekly: 4}           # Training can resume from these. With only the archive left, a week is lost.
    keep_weights: {daily: 77}   # These can be evaluated and exported, but not resumed from.
