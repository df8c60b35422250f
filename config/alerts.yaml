# Prometheus alert rules for coldthread. docs/running.md explains them.
#
# Give all of one deployment's `serve` and `worker` targets one job name: each reports the same facts, and the rules
# fold them by job, so that an alert fires once.
groups:
  - name: coldthread
    rules:
      - alert: ColdthreadSweepOverdue
        expr: time() - max by (job) (coldthread_sweep_due_timestamp_seconds) > 6 * 3600
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: A sweep was due over 6 hours ago, and none has succeeded since.
          action: Run `coldthread runs`, then `coldthread doctor`. Check that a worker is running.

      - alert: ColdthreadSweepFailed
        expr: max by (job) (coldthread_last_sweep_failed) == 1
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: The last sweep failed, in whole or part. What it could not archive is still in Postgres.
          action: Run `coldthread runs` for the cause, and `coldthread archive` to try again.

      - alert: ColdthreadFallingBehind
        expr: max by (job) (coldthread_last_sweep_cut_short) == 1
        for: 3d
        labels: { severity: warning }
        annotations:
          summary: For three days no sweep has reached the last thread.
          action: Raise schedule.stopAfter, or set schedule.pace to full, unless this is a first backlog.

      - alert: ColdthreadDamageFound
        # A restore that meets damage does not mark the archive; `verify` and the scrub do.
        expr: >-
          max by (job) (coldthread_damaged_archives) > 0
          or sum by (job) (increase(coldthread_restores_total{result="damaged"}[1h])) > 0
        labels: { severity: critical }
        annotations:
          summary: An archive is missing or has failed its checks.
          action: Run `coldthread pause`, then `coldthread verify`. See docs/recovery.md.

      - alert: ColdthreadLiveReadsSlow
        expr: >-
          histogram_quantile(0.95, sum by (job, le) (rate(coldthread_live_read_duration_seconds_bucket[10m]))) > 0.08
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The 95th percentile of live reads is over 80 ms.
          action: If a sweep is running, lower limits.bytesPerSecond. Otherwise look for locks and bloat.

      - alert: ColdthreadRestoresFailing
        expr: sum by (job) (increase(coldthread_restores_total{result="failed"}[10m])) > 0
        for: 15m
        labels: { severity: critical }
        annotations:
          summary: Restores keep failing, so returning users get errors.
          action: Read the log, and run `coldthread doctor`.

      - alert: ColdthreadQueueStalled
        expr: >-
          max by (job, queue) (coldthread_queue_jobs{state="waiting"}) > 0
          and max by (job, queue) (coldthread_queue_jobs{state="active"}) == 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Jobs are waiting in {{ $labels.queue }}, and no worker has taken one.
          action: Start a worker with the same settings.

      - alert: ColdthreadPartDown
        expr: min by (job, part) (coldthread_up) == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: A coldthread process cannot use its {{ $labels.part }}.
          action: Its log has the cause. Run `coldthread doctor` beside it.

      - alert: ColdthreadLeftPaused
        expr: max by (job) (coldthread_paused) == 1
        for: 1d
        labels: { severity: warning }
        annotations:
          summary: Deletion has been paused for a day, which stops sweeps and erasures.
          action: Run `coldthread resume` once the reason has passed.

      - alert: ColdthreadErasureOverdue
        expr: time() - min by (job) (coldthread_oldest_pending_erasure_timestamp_seconds) > 7 * 86400
        labels: { severity: warning }
        annotations:
          summary: An erasure has been pending for a week.
          action: Run `coldthread erase --pending --dry-run` to see what it waits for.

      - alert: ColdthreadSilent
        # With several deployments, repeat this rule with each one's job in the selector.
        expr: absent(coldthread_up)
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: No coldthread process is being scraped, so no other alert can fire.
          action: Check that `serve` or `worker` runs, and that Prometheus has its token.
