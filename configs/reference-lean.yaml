# reference.yaml with an archive of about 100 TB in place of 540 TB. Of a checkpoint's 7 TB, 1 TB is
# weights. The archive keeps those of every day, and a whole checkpoint of each of the last four weeks.
# Set the run's name, the paths and the bucket, then run
#   tierctl -c reference-lean.yaml check
run: reference-500b-lean
timezone: UTC                   # The time zone of the daily rule.
rto: 10m                        # Recovery time objective: "tierctl drill" fails if a restore takes longer.

save:
  every: 1h                     # Or auto, together with mtbf; "tierctl simulate --every" compares them.

weights: [model]                # The keys of the state that keep_weights keeps. This is the default.

tiers:                          # Fastest first.
  - name: host
    driver: memory
    path: /dev/shm/tierctl
    capacity: 24GB              # On each node: its share of two checkpoints.

  - name: nvme
    driver: local
    path: /local/ckpt
    keep: {last: 2}

  # Plan for 28 TB, which is three copies and the one being written, and up to 7 TB more for each
  # day that awaits archiving: what the archive wants of that day is held here until it has it.
  - name: lustre
    driver: lustre              # Stripes each part by its size, unless you set stripe_count and stripe_size.
    path: /lustre/proj/ckpt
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
