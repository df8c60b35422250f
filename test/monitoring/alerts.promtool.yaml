# For `promtool test rules`. Its clock starts at the epoch. Each case looks at ALERTS, so it pins when an alert fires,
# and that no other does, without repeating the wording.
rule_files: [../../config/alerts.yaml]
evaluation_interval: 5m
tests:
  - name: an overdue sweep fires once for two processes, and ends with a success
    interval: 5m
    input_series:
      - { series: 'coldthread_up{job="c", part="store"}', values: 1+0x900 }
      - { series: 'coldthread_sweep_due_timestamp_seconds{job="c", instance="a"}', values: 3600+0x95 90000+0x20 }
      - { series: 'coldthread_sweep_due_timestamp_seconds{job="c", instance="b"}', values: 3600+0x95 90000+0x20 }
    promql_expr_test:
      - expr: &firing count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 7h
        exp_samples: []
      - expr: *firing
        eval_time: 7h15m
        exp_samples: [{ labels: '{alertname="ColdthreadSweepOverdue"}', value: 1 }]
      - expr: *firing
        eval_time: 8h10m
        exp_samples: []

  - name: a failed sweep
    interval: 5m
    input_series:
      - { series: 'coldthread_up{job="c", part="store"}', values: 1+0x900 }
      - { series: 'coldthread_last_sweep_failed{job="c"}', values: 0 1+0x20 }
    promql_expr_test:
      - expr: *firing
        eval_time: 1h
        exp_samples: []
      - expr: *firing
        eval_time: 1h10m
        exp_samples: [{ labels: '{alertname="ColdthreadSweepFailed"}', value: 1 }]

  - name: sweeps that keep stopping early
    interval: 5m
    input_series:
      - { series: 'coldthread_up{job="c", part="store"}', values: 1+0x900 }
      - { series: 'coldthread_last_sweep_cut_short{job="c"}', values: 1+0x900 }
    promql_expr_test:
      - expr: *firing
        eval_time: 71h
        exp_samples: []
      - expr: *firing
        eval_time: 73h
        exp_samples: [{ labels: '{alertname="ColdthreadFallingBehind"}', value: 1 }]

  - name: damage that a check found
    interval: 5m
    input_series:
      - { series: 'coldthread_up{job="c", part="store"}', values: 1+0x900 }
      - { series: 'coldthread_damaged_archives{job="c"}', values: 0 0 2 2 0 }
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples: []
      - expr: *firing
        eval_time: 10m
        exp_samples: [{ labels: '{alertname="ColdthreadDamageFound"}', value: 1 }]
      - expr: *firing
        eval_time: 20m
        exp_samples: []

  - name: damage that only a restore met
    interval: 5m
    input_series:
      - { series: 'coldthread_up{job="c", part="store"}', values: 1+0x900 }
      - { series: 'coldthread_damaged_archives{job="c"}', values: 0+0x20 }
      - { series: 'coldthread_restores_total{job="c", result="damaged"}', values: 0 0 1+0x20 }
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples: []
      - expr: *firing
        eval_time: 10m
        exp_samples: [{ labels: '{alertname="ColdthreadDamageFound"}', value: 1 }]
      - expr: *firing
        eval_time: 90m
        exp_samples: []

  - name: 4% of live reads over 80 ms
    interval: 5m
    input_series:
      - { series: 'coldthread_up{job="c", part="store"}', values: 1+0x900 }
      - { series: 'coldthread_live_read_duration_seconds_bucket{job="c", le="0.04"}', values: 0+50x10 }
      - { series: 'coldthread_live_read_duration_seconds_bucket{job="c", le="0.08"}', values: 0+96x10 }
      - { series: 'coldthread_live_read_duration_seconds_bucket{job="c", le="0.16"}', values: 0+100x10 }
      - { series: 'coldthread_live_read_duration_seconds_bucket{job="c", le="+Inf"}', values: 0+100x10 }
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples: []

  - name: 6% of live reads over 80 ms
    interval: 5m
    input_series:
      - { series: 'coldthread_up{job="c", part="store"}', values: 1+0x900 }
      - { series: 'coldthread_live_read_duration_seconds_bucket{job="c", le="0.04"}', values: 0+50x10 }
      - { series: 'coldthread_live_read_duration_seconds_bucket{job="c", le="0.08"}', values: 0+94x10 }
      - { series: 'coldthread_live_read_duration_seconds_bucket{job="c", le="0.16"}', values: 0+100x10 }
      - { series: 'coldthread_live_read_duration_seconds_bucket{job="c", le="+Inf"}', values: 0+100x10 }
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples: []
      - expr: *firing
        eval_time: 30m
        exp_samples: [{ labels: '{alertname="ColdthreadLiveReadsSlow"}', value: 1 }]

  - name: one failed restore is let pass, and a run of them is not
    interval: 5m
    input_series:
      - { series: 'coldthread_up{job="c", part="store"}', values: 1+0x900 }
      - { series: 'coldthread_restores_total{job="c", result="failed"}', values: 0 1+0x10 2+1x10 }
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples: []
      - expr: *firing
        eval_time: 25m
        exp_samples: []
      - expr: *firing
        eval_time: 90m
        exp_samples: [{ labels: '{alertname="ColdthreadRestoresFailing"}', value: 1 }]

  - name: jobs that wait behind others, then for nobody
    interval: 5m
    input_series:
      - { series: 'coldthread_up{job="c", part="store"}', values: 1+0x900 }
      - { series: 'coldthread_queue_jobs{job="c", queue="restores", state="waiting"}', values: 3+0x20 }
      - { series: 'coldthread_queue_jobs{job="c", queue="restores", state="active"}', values: 1+0x6 0+0x10 }
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples: []
      - expr: *firing
        eval_time: 50m
        exp_samples: [{ labels: '{alertname="ColdthreadQueueStalled"}', value: 1 }]

  - name: one process that cannot reach the queue
    interval: 5m
    input_series:
      - { series: 'coldthread_up{job="c", part="store"}', values: 1+0x900 }
      - { series: 'coldthread_up{job="c", part="queue", instance="a"}', values: 1+0x10 }
      - { series: 'coldthread_up{job="c", part="queue", instance="b"}', values: 1 0+0x10 }
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples: []
      - expr: *firing
        eval_time: 15m
        exp_samples: [{ labels: '{alertname="ColdthreadPartDown"}', value: 1 }]

  - name: a pause that nobody lifted
    interval: 5m
    input_series:
      - { series: 'coldthread_up{job="c", part="store"}', values: 1+0x900 }
      - { series: 'coldthread_paused{job="c"}', values: 1+0x320 }
    promql_expr_test:
      - expr: *firing
        eval_time: 23h
        exp_samples: []
      - expr: *firing
        eval_time: 25h
        exp_samples: [{ labels: '{alertname="ColdthreadLeftPaused"}', value: 1 }]

  - name: an erasure that waits
    interval: 5m
    input_series:
      - { series: 'coldthread_up{job="c", part="store"}', values: 1+0x900 }
      - { series: 'coldthread_oldest_pending_erasure_timestamp_seconds{job="c"}', values: -600000+0x30 }
    promql_expr_test:
      - expr: *firing
        eval_time: 1h
        exp_samples: []
      - expr: *firing
        eval_time: 2h
        exp_samples: [{ labels: '{alertname="ColdthreadErasureOverdue"}', value: 1 }]

  - name: scrapes that stop
    interval: 5m
    input_series:
      - { series: 'coldthread_up{job="c", part="store"}', values: 1+0x3 }
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples: []
      - expr: *firing
        eval_time: 45m
        exp_samples: [{ labels: '{alertname="ColdthreadSilent"}', value: 1 }]
