# Alerts for "tierctl status --prometheus". Name this file under rule_files in prometheus.yml.
# Many nodes report each run, so a rule about a run or a shared tier combines them into one alert.
groups:
  - name: tierctl-run
    rules:
      - alert: TierctlMetricsStale
        expr: time() - max by (run, node) (tierctl_status_timestamp_seconds) > 600
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} has stopped writing the metrics of {{ $labels.run }}. Check its timer, or delete the file."

      - alert: TierctlJobFailed
        expr: max by (run) (tierctl_job_state{state=~"crashed|failed"})
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "The job of {{ $labels.run }} has failed, and no other has saved for an hour."

      - alert: TierctlJobNotResumed
        expr: max by (run) (tierctl_job_state{state="preempted"})
        for: 12h
        labels: {severity: warning}
        annotations:
          summary: "The job of {{ $labels.run }} was preempted, and no other has saved for 12 hours."

      - alert: TierctlDiverged
        expr: max by (run) (tierctl_diverged) == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.run }} is saving NaN or infinite parameters. A restart resumes from its last healthy checkpoint."

      # This alert fires for a day after each loss.
      - alert: TierctlCheckpointLost
        expr: max by (run) (tierctl_lost_checkpoints - min_over_time(tierctl_lost_checkpoints[1d])) > 0
        labels: {severity: critical}
        annotations:
          summary: "A full tier evicted a checkpoint that the policy of {{ $labels.run }} keeps. See tierctl status."

      - alert: TierctlCheckpointsUnseen
        expr: max by (run) (tierctl_unseen_checkpoints) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "A job of {{ $labels.run }} continued without checkpoints that it could not see. tierctl status says how to choose."

      - alert: TierctlSavesStopped
        expr: |
          time() - max by (run) (tierctl_last_save_timestamp_seconds)
            > 2 * max by (run) (tierctl_save_interval_seconds) + 600
          and on (run) tierctl_job_state{state=~"running.*"}
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.run }} has missed two saves."

      - alert: TierctlSaveFailed
        expr: max by (run) (increase(tierctl_failed_saves_total[30m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "A save of {{ $labels.run }} was sealed on no tier. See tierctl log."

      - alert: TierctlStallHigh
        expr: |
          max by (run) (tierctl_save_cost_seconds / tierctl_save_interval_seconds) > 0.05
          and on (run) tierctl_job_state{state=~"running.*"}
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Saves take {{ $value | humanizePercentage }} of the time of {{ $labels.run }}."

  - name: tierctl-tiers
    rules:
      - alert: TierctlTierUnreachable
        expr: count by (run, tier) (tierctl_tier_up == 0 and on (run, tier) tierctl_tier_info{training_access="true"})
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "Tier {{ $labels.tier }} of {{ $labels.run }} cannot be listed on {{ $value }} node(s)."

      - alert: TierctlTierBehind
        expr: |
          max by (run, tier) (tierctl_tier_pending_copies) > 0
          and on (run, tier) tierctl_tier_info{promote="auto"}
          unless on (run, tier) increase(tierctl_copies_total[15m]) > 0
        for: 1h
        labels: {severity: critical}
        annotations:
          summary: "Copies of {{ $labels.run }} are pending on tier {{ $labels.tier }}, which has taken none for an hour."

      - alert: TierctlArchiveBehind
        expr: |
          max by (run, tier) (tierctl_tier_pending_copies) > 0
          and on (run, tier) tierctl_tier_info{promote="nightly"}
          unless on (run, tier) increase(tierctl_copies_total[15m]) > 0
        for: 36h
        labels: {severity: warning}
        annotations:
          summary: "Tier {{ $labels.tier }} of {{ $labels.run }} has missed a night. Check the archive job."

      - alert: TierctlTierErrors
        expr: max by (run, tier) (increase(tierctl_errors_total[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Tier {{ $labels.tier }} of {{ $labels.run }} has failed in the last hour. See tierctl log."

      # The memory tier is left out, since each save reuses its memory.
      - alert: TierctlTierNearlyFull
        expr: |
          count by (run, tier) (
            (
              tierctl_tier_free_bytes < tierctl_tier_newest_bytes
              or tierctl_tier_capacity_bytes - tierctl_tier_used_bytes < tierctl_tier_newest_bytes
            ) unless on (run, tier) tierctl_tier_info{driver="memory"}
          )
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Tier {{ $labels.tier }} has no room for another copy of {{ $labels.run }}."

      - alert: TierctlCopyDamaged
        expr: max by (run, tier) (tierctl_tier_damaged_copies) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A copy of {{ $labels.run }} on tier {{ $labels.tier }} is damaged. Run tierctl verify --repair."

  - name: tierctl-drills
    rules:
      - alert: TierctlDrillFailed
        expr: min by (run, tier) (tierctl_drill_success) == 0
        labels: {severity: critical}
        annotations:
          summary: "The last drill of {{ $labels.run }} has failed{{ with $labels.tier }} on tier {{ . }}{{ end }}."

      - alert: TierctlRestoreTooSlow
        expr: max by (run, tier) (tierctl_drill_duration_seconds > tierctl_rto_seconds)
        labels: {severity: warning}
        annotations:
          summary: "Restoring {{ $labels.run }} from tier {{ $labels.tier }} took {{ $value | humanizeDuration }}, which is more than its rto."

  - name: tierctl-drives
    rules:
      - alert: TierctlDriveWarning
        expr: max by (node, drive, warning) (tierctl_drive_warning) == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.drive }} of {{ $labels.node }} gives the critical warning {{ $labels.warning }}."

      - alert: TierctlDriveSpareLow
        expr: min by (node, drive) (tierctl_drive_spare_ratio < tierctl_drive_spare_threshold_ratio + 0.1)
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.drive }} of {{ $labels.node }} has {{ $value | humanizePercentage }} of its spare blocks left."

      - alert: TierctlDriveHot
        expr: max by (node, drive) (tierctl_drive_temperature_celsius) > 70
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.drive }} of {{ $labels.node }} is at {{ $value }} C."

      - alert: TierctlDriveMediaErrors
        expr: max by (node, drive) (increase(tierctl_drive_media_errors_total[1d])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.drive }} of {{ $labels.node }} has had errors that it could not correct."

      # The current wear plus what each run will add, or the current wear alone if nothing is projected.
      - alert: TierctlDriveWearsOut
        expr: |
          (
            max by (node, drive) (tierctl_drive_wear_ratio)
              + sum by (node, drive) (tierctl_drive_projected_wear_ratio - tierctl_drive_wear_ratio)
            or max by (node, drive) (tierctl_drive_wear_ratio)
          ) >= 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.drive }} of {{ $labels.node }} will have used {{ $value | humanizePercentage }} of its rated life."

      - alert: TierctlDriveUnreadable
        expr: max by (node, drive) (tierctl_drive_up) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The SMART log of {{ $labels.drive }} of {{ $labels.node }} cannot be read. tierctl status says why."
