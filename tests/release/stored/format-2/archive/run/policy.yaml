run: run
save:
  incremental: true
tiers:
- name: lustre
  driver: shared
  path: /tmp/tmpo3lb15ls/lustre
  compress: zstd
  keep:
    last: 2
  keep_weights:
    last: 3
- name: archive
  driver: shared
  path: /tmp/tmpo3lb15ls/archive
  promote: manual
  training_access: false
  compress: zstd
  keep_weights:
    last: 3
