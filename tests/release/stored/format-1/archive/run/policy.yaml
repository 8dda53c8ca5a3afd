run: run
tiers:
- name: lustre
  driver: shared
  path: /tmp/tmpefdg__k_/lustre
- name: archive
  driver: shared
  path: /tmp/tmpefdg__k_/archive
  promote: manual
  training_access: false
  compress: zstd
