# promtool test rules alerts.test.yaml
rule_files: [alerts.yaml]
evaluation_interval: 5m

tests:
  - name: a writer dies, and its file stays
    interval: 1m
    input_series:
      - {series: 'tierctl_status_timestamp_seconds{run="r", node="a"}', values: 0x30}
      - {series: 'tierctl_status_timestamp_seconds{run="r", node="b"}', values: 0+60x30}
    alert_rule_test:
      - {eval_time: 5m, alertname: TierctlMetricsStale, exp_alerts: []}
      - eval_time: 15m
        alertname: TierctlMetricsStale
        exp_alerts:
          - exp_labels: {severity: warning, run: r, node: a}
            exp_annotations: {summary: "a has stopped writing the metrics of r. Check its timer, or delete the file."}

  - name: only the first node can tell that the job has crashed
    interval: 1m
    input_series:
      - {series: 'tierctl_job_state{run="r", node="a", state="crashed"}', values: 1x70}
      - {series: 'tierctl_job_state{run="r", node="b", state="running or crashed"}', values: 1x70}
      - {series: 'tierctl_job_state{run="done", node="a", state="finished"}', values: 1x70}
    alert_rule_test:
      - {eval_time: 30m, alertname: TierctlJobFailed, exp_alerts: []}
      - eval_time: 65m
        alertname: TierctlJobFailed
        exp_alerts:
          - exp_labels: {severity: warning, run: r}
            exp_annotations: {summary: "The job of r has failed, and no other has saved for an hour."}

  - name: a preempted job has not failed, but it should come back
    interval: 5m
    input_series:
      - {series: 'tierctl_job_state{run="r", node="a", state="preempted"}', values: 1x150}
    alert_rule_test:
      - {eval_time: 11h, alertname: TierctlJobFailed, exp_alerts: []}
      - {eval_time: 11h, alertname: TierctlJobNotResumed, exp_alerts: []}
      - eval_time: 12h10m
        alertname: TierctlJobNotResumed
        exp_alerts:
          - exp_labels: {severity: warning, run: r}
            exp_annotations: {summary: "The job of r was preempted, and no other has saved for 12 hours."}

  - name: a run diverges, which only its own node sees, and recovers
    interval: 1m
    input_series:
      - {series: 'tierctl_diverged{run="r", node="a"}', values: 0x9 1x19 0x30}
      - {series: 'tierctl_diverged{run="r", node="login"}', values: 0x60}
    alert_rule_test:
      - {eval_time: 5m, alertname: TierctlDiverged, exp_alerts: []}
      - eval_time: 15m
        alertname: TierctlDiverged
        exp_alerts:
          - exp_labels: {severity: critical, run: r}
            exp_annotations: {summary: "r is saving NaN or infinite parameters. A restart resumes from its last healthy checkpoint."}
      - {eval_time: 40m, alertname: TierctlDiverged, exp_alerts: []}

  - name: a loss is news for a day
    interval: 5m
    input_series:
      - {series: 'tierctl_lost_checkpoints{run="r", node="a"}', values: 2x11 3x320}
    alert_rule_test:
      - {eval_time: 30m, alertname: TierctlCheckpointLost, exp_alerts: []}
      - eval_time: 2h
        alertname: TierctlCheckpointLost
        exp_alerts:
          - exp_labels: {severity: critical, run: r}
            exp_annotations: {summary: "A full tier evicted a checkpoint that the policy of r keeps. See tierctl status."}
      - {eval_time: 26h, alertname: TierctlCheckpointLost, exp_alerts: []}

  - name: unseen checkpoints wait for a decision, unless training soon passes them
    interval: 1m
    input_series:
      - {series: 'tierctl_unseen_checkpoints{run="r", node="a"}', values: 3x70}
      - {series: 'tierctl_unseen_checkpoints{run="passed", node="a"}', values: 1x30 0x40}
    alert_rule_test:
      - eval_time: 65m
        alertname: TierctlCheckpointsUnseen
        exp_alerts:
          - exp_labels: {severity: warning, run: r}
            exp_annotations: {summary: "A job of r continued without checkpoints that it could not see. tierctl status says how to choose."}

  - name: saves stop, which is as it should be once a job has finished
    interval: 1m
    input_series:
      - {series: 'tierctl_last_save_timestamp_seconds{run="r", node="a"}', values: 600x60}
      - {series: 'tierctl_last_save_timestamp_seconds{run="r", node="b"}', values: 0x60}
      - {series: 'tierctl_save_interval_seconds{run="r", node="a"}', values: 600x60}
      - {series: 'tierctl_job_state{run="r", node="a", state="running or crashed"}', values: 1x60}
      - {series: 'tierctl_last_save_timestamp_seconds{run="done", node="a"}', values: 0x60}
      - {series: 'tierctl_save_interval_seconds{run="done", node="a"}', values: 600x60}
      - {series: 'tierctl_job_state{run="done", node="a", state="finished"}', values: 1x60}
    alert_rule_test:
      - {eval_time: 35m, alertname: TierctlSavesStopped, exp_alerts: []}
      - eval_time: 45m
        alertname: TierctlSavesStopped
        exp_alerts:
          - exp_labels: {severity: critical, run: r}
            exp_annotations: {summary: "r has missed two saves."}

  - name: two nodes report one failed save and one error
    interval: 1m
    input_series:
      - {series: 'tierctl_failed_saves_total{run="r", node="a"}', values: 0x9 1x90}
      - {series: 'tierctl_failed_saves_total{run="r", node="b"}', values: 0x9 1x90}
      - {series: 'tierctl_errors_total{run="r", node="a", tier="t"}', values: 4x9 5x90}
      - {series: 'tierctl_errors_total{run="r", node="b", tier="t"}', values: 4x9 5x90}
    alert_rule_test:
      - {eval_time: 5m, alertname: TierctlSaveFailed, exp_alerts: []}
      - eval_time: 15m
        alertname: TierctlSaveFailed
        exp_alerts:
          - exp_labels: {severity: critical, run: r}
            exp_annotations: {summary: "A save of r was sealed on no tier. See tierctl log."}
      - {eval_time: 60m, alertname: TierctlSaveFailed, exp_alerts: []}
      - {eval_time: 5m, alertname: TierctlTierErrors, exp_alerts: []}
      - eval_time: 15m
        alertname: TierctlTierErrors
        exp_alerts:
          - exp_labels: {severity: warning, run: r, tier: t}
            exp_annotations: {summary: "Tier t of r has failed in the last hour. See tierctl log."}

  - name: saves cost too much
    interval: 1m
    input_series:
      - {series: 'tierctl_save_cost_seconds{run="r", node="a"}', values: 60x70}
      - {series: 'tierctl_save_interval_seconds{run="r", node="a"}', values: 600x70}
      - {series: 'tierctl_job_state{run="r", node="a", state="running"}', values: 1x70}
      - {series: 'tierctl_save_cost_seconds{run="cheap", node="a"}', values: 6x70}
      - {series: 'tierctl_save_interval_seconds{run="cheap", node="a"}', values: 600x70}
      - {series: 'tierctl_job_state{run="cheap", node="a", state="running"}', values: 1x70}
    alert_rule_test:
      - eval_time: 65m
        alertname: TierctlStallHigh
        exp_alerts:
          - exp_labels: {severity: warning, run: r}
            exp_annotations: {summary: "Saves take 10% of the time of r."}

  - name: a tier is down for two nodes, and another is not meant to be in reach
    interval: 1m
    input_series:
      - {series: 'tierctl_tier_up{run="r", node="a", tier="t"}', values: 0x20}
      - {series: 'tierctl_tier_up{run="r", node="b", tier="t"}', values: 0x20}
      - {series: 'tierctl_tier_up{run="r", node="c", tier="t"}', values: 1x20}
      - {series: 'tierctl_tier_info{run="r", node="a", tier="t", training_access="true"}', values: 1x20}
      - {series: 'tierctl_tier_up{run="r", node="a", tier="vault"}', values: 0x20}
      - {series: 'tierctl_tier_info{run="r", node="a", tier="vault", training_access="false"}', values: 1x20}
    alert_rule_test:
      - {eval_time: 5m, alertname: TierctlTierUnreachable, exp_alerts: []}
      - eval_time: 15m
        alertname: TierctlTierUnreachable
        exp_alerts:
          - exp_labels: {severity: critical, run: r, tier: t}
            exp_annotations: {summary: "Tier t of r cannot be listed on 2 node(s)."}

  - name: copies are pending, though a login node sees none
    interval: 5m
    input_series:
      - {series: 'tierctl_tier_pending_copies{run="r", node="a", tier="stuck"}', values: 2x450}
      - {series: 'tierctl_tier_pending_copies{run="r", node="login", tier="stuck"}', values: 0x450}
      - {series: 'tierctl_copies_total{run="r", node="a", tier="stuck"}', values: 7x450}
      - {series: 'tierctl_tier_info{run="r", node="a", tier="stuck", promote="auto"}', values: 1x450}
      - {series: 'tierctl_tier_pending_copies{run="r", node="a", tier="busy"}', values: 1x450}
      - {series: 'tierctl_copies_total{run="r", node="a", tier="busy"}', values: 0+1x450}
      - {series: 'tierctl_tier_info{run="r", node="a", tier="busy", promote="auto"}', values: 1x450}
      - {series: 'tierctl_tier_pending_copies{run="r", node="a", tier="archive"}', values: 1x450}
      - {series: 'tierctl_tier_info{run="r", node="a", tier="archive", promote="nightly"}', values: 1x450}
    alert_rule_test:
      - {eval_time: 30m, alertname: TierctlTierBehind, exp_alerts: []}
      - eval_time: 2h
        alertname: TierctlTierBehind
        exp_alerts:
          - exp_labels: {severity: critical, run: r, tier: stuck}
            exp_annotations: {summary: "Copies of r are pending on tier stuck, which has taken none for an hour."}
      - {eval_time: 25h, alertname: TierctlArchiveBehind, exp_alerts: []}
      - eval_time: 37h
        alertname: TierctlArchiveBehind
        exp_alerts:
          - exp_labels: {severity: warning, run: r, tier: archive}
            exp_annotations: {summary: "Tier archive of r has missed a night. Check the archive job."}

  - name: one node's disk fills up, and a copy is damaged
    interval: 1m
    input_series:
      - {series: 'tierctl_tier_free_bytes{run="r", node="a", tier="t"}', values: 5x20}
      - {series: 'tierctl_tier_newest_bytes{run="r", node="a", tier="t"}', values: 10x20}
      - {series: 'tierctl_tier_free_bytes{run="r", node="a", tier="host"}', values: 5x20}
      - {series: 'tierctl_tier_newest_bytes{run="r", node="a", tier="host"}', values: 10x20}
      - {series: 'tierctl_tier_info{run="r", node="a", tier="host", driver="memory"}', values: 1x20}
      - {series: 'tierctl_tier_free_bytes{run="r", node="a", tier="roomy"}', values: 50x20}
      - {series: 'tierctl_tier_newest_bytes{run="r", node="a", tier="roomy"}', values: 10x20}
      - {series: 'tierctl_tier_capacity_bytes{run="r", node="a", tier="capped"}', values: 25x20}
      - {series: 'tierctl_tier_used_bytes{run="r", node="a", tier="capped"}', values: 20x20}
      - {series: 'tierctl_tier_newest_bytes{run="r", node="a", tier="capped"}', values: 10x20}
      - {series: 'tierctl_tier_damaged_copies{run="r", node="a", tier="t"}', values: 1x20}
      - {series: 'tierctl_tier_damaged_copies{run="r", node="a", tier="roomy"}', values: 0x20}
    alert_rule_test:
      - eval_time: 20m
        alertname: TierctlTierNearlyFull
        exp_alerts:
          - exp_labels: {severity: warning, run: r, tier: t}
            exp_annotations: {summary: "Tier t has no room for another copy of r."}
          - exp_labels: {severity: warning, run: r, tier: capped}
            exp_annotations: {summary: "Tier capped has no room for another copy of r."}
      - eval_time: 20m
        alertname: TierctlCopyDamaged
        exp_alerts:
          - exp_labels: {severity: warning, run: r, tier: t}
            exp_annotations: {summary: "A copy of r on tier t is damaged. Run tierctl verify --repair."}

  - name: drills fail or take too long
    interval: 1m
    input_series:
      - {series: 'tierctl_drill_success{run="r", node="a"}', values: 0x5}
      - {series: 'tierctl_drill_success{run="r", node="a", tier="t"}', values: 0x5}
      - {series: 'tierctl_drill_success{run="r", node="a", tier="fast"}', values: 1x5}
      - {series: 'tierctl_drill_duration_seconds{run="r", node="a", tier="t"}', values: 90x5}
      - {series: 'tierctl_rto_seconds{run="r", node="a", tier="t"}', values: 60x5}
      - {series: 'tierctl_drill_duration_seconds{run="r", node="a", tier="fast"}', values: 9x5}
      - {series: 'tierctl_rto_seconds{run="r", node="a", tier="fast"}', values: 60x5}
    alert_rule_test:
      - eval_time: 5m
        alertname: TierctlDrillFailed
        exp_alerts:
          - exp_labels: {severity: critical, run: r}
            exp_annotations: {summary: "The last drill of r has failed."}
          - exp_labels: {severity: critical, run: r, tier: t}
            exp_annotations: {summary: "The last drill of r has failed on tier t."}
      - eval_time: 5m
        alertname: TierctlRestoreTooSlow
        exp_alerts:
          - exp_labels: {severity: warning, run: r, tier: t}
            exp_annotations: {summary: "Restoring r from tier t took 1m 30s, which is more than its rto."}

  - name: a drive goes bad
    interval: 1m
    input_series:
      - {series: 'tierctl_drive_warning{run="r", node="a", drive="d", warning="read_only"}', values: 0x9 1x30}
      - {series: 'tierctl_drive_warning{run="other", node="a", drive="d", warning="read_only"}', values: 0x9 1x30}
      - {series: 'tierctl_drive_spare_ratio{run="r", node="a", drive="d"}', values: 1x9 0.15x30}
      - {series: 'tierctl_drive_spare_threshold_ratio{run="r", node="a", drive="d"}', values: 0.1x40}
      - {series: 'tierctl_drive_temperature_celsius{run="r", node="a", drive="d"}', values: 40x9 80x30}
      - {series: 'tierctl_drive_media_errors_total{run="r", node="a", drive="d"}', values: 2x9 3x30}
      - {series: 'tierctl_drive_up{run="r", node="a", drive="e"}', values: 1x9 0x30}
    alert_rule_test:
      - {eval_time: 5m, alertname: TierctlDriveWarning, exp_alerts: []}
      - {eval_time: 5m, alertname: TierctlDriveSpareLow, exp_alerts: []}
      - {eval_time: 5m, alertname: TierctlDriveHot, exp_alerts: []}
      - {eval_time: 5m, alertname: TierctlDriveMediaErrors, exp_alerts: []}
      - {eval_time: 5m, alertname: TierctlDriveUnreadable, exp_alerts: []}
      - eval_time: 30m
        alertname: TierctlDriveWarning
        exp_alerts:
          - exp_labels: {severity: critical, node: a, drive: d, warning: read_only}
            exp_annotations: {summary: "d of a gives the critical warning read_only."}
      - eval_time: 30m
        alertname: TierctlDriveSpareLow
        exp_alerts:
          - exp_labels: {severity: warning, node: a, drive: d}
            exp_annotations: {summary: "d of a has 15% of its spare blocks left."}
      - eval_time: 30m
        alertname: TierctlDriveHot
        exp_alerts:
          - exp_labels: {severity: warning, node: a, drive: d}
            exp_annotations: {summary: "d of a is at 80 C."}
      - eval_time: 30m
        alertname: TierctlDriveMediaErrors
        exp_alerts:
          - exp_labels: {severity: warning, node: a, drive: d}
            exp_annotations: {summary: "d of a has had errors that it could not correct."}
      - eval_time: 30m
        alertname: TierctlDriveUnreadable
        exp_alerts:
          - exp_labels: {severity: warning, node: a, drive: e}
            exp_annotations: {summary: "The SMART log of e of a cannot be read. tierctl status says why."}

  - name: two runs wear out a drive that would outlast either
    interval: 1m
    input_series:
      - {series: 'tierctl_drive_wear_ratio{run="r", node="a", drive="d"}', values: 0.5x70}
      - {series: 'tierctl_drive_projected_wear_ratio{run="r", node="a", drive="d"}', values: 0.8x70}
      - {series: 'tierctl_drive_wear_ratio{run="other", node="a", drive="d"}', values: 0.5x70}
      - {series: 'tierctl_drive_projected_wear_ratio{run="other", node="a", drive="d"}', values: 0.8x70}
      - {series: 'tierctl_drive_wear_ratio{run="r", node="a", drive="alone"}', values: 0.5x70}
      - {series: 'tierctl_drive_projected_wear_ratio{run="r", node="a", drive="alone"}', values: 0.8x70}
      - {series: 'tierctl_drive_wear_ratio{run="r", node="a", drive="old"}', values: 1.2x70}
    alert_rule_test:
      - eval_time: 65m
        alertname: TierctlDriveWearsOut
        exp_alerts:
          - exp_labels: {severity: warning, node: a, drive: d}
            exp_annotations: {summary: "d of a will have used 110% of its rated life."}
          - exp_labels: {severity: warning, node: a, drive: old}
            exp_annotations: {summary: "old of a will have used 120% of its rated life."}
