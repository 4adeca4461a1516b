# promtool test rules deploy/prometheus/alerts.test.yaml
# Each test asks for every alert that fires, so it also shows that the others stay quiet.
rule_files: [alerts.yaml]

tests:
  - name: an outage that alternates between open and half_open is one alert for the route, and ends with it
    interval: 1m
    input_series:
      - { series: 'breakerd_circuit_state{job="breakerd",instance="a",route="charge",state="closed"}', values: "1 0x5 1" }
      - { series: 'breakerd_circuit_state{job="breakerd",instance="a",route="charge",state="open"}', values: "0 1 0 1 0 1 0 0" }
      - { series: 'breakerd_circuit_state{job="breakerd",instance="a",route="charge",state="half_open"}', values: "0 0 1 0 1 0 1 0" }
      - { series: 'breakerd_circuit_state{job="breakerd",instance="b",route="charge",state="closed"}', values: "1 0x5 1" }
      - { series: 'breakerd_circuit_state{job="breakerd",instance="a",route="refund",state="closed"}', values: "1x7" }
      - { series: 'breakerd_circuit_shadow{job="breakerd",instance="a",route="charge"}', values: "0x7" }
      - { series: 'breakerd_circuit_forced{job="breakerd",instance="a",route="charge"}', values: "0x7" }
      - { series: 'breakerd_circuit_transitions_total{job="breakerd",instance="a",route="charge",to="open"}', values: "0+9x7" }
      - { series: 'up{job="breakerd",instance="a"}', values: "1x7" }
    alert_rule_test:
      - { eval_time: 2m, alertname: BreakerdCircuitNotClosed, exp_alerts: [] }
      - eval_time: 3m
        alertname: BreakerdCircuitNotClosed
        exp_alerts:
          - exp_labels: { job: breakerd, route: charge, severity: critical }
            exp_annotations:
              summary: Route charge is refusing calls on 2 replica(s)
              runbook: docs/runbook.md#breakerdcircuitnotclosed
    promql_expr_test:
      - expr: &firing count by (alertname, job, route) (ALERTS{alertstate="firing"})
        eval_time: 6m
        exp_samples: [{ labels: '{alertname="BreakerdCircuitNotClosed",job="breakerd",route="charge"}', value: 1 }]
      - { expr: *firing, eval_time: 7m, exp_samples: [] }

  - name: a circuit in shadow mode warns instead of paging
    interval: 1m
    input_series:
      - { series: 'breakerd_circuit_state{job="breakerd",instance="a",route="charge",state="closed"}', values: "0x3" }
      - { series: 'breakerd_circuit_shadow{job="breakerd",instance="a",route="charge"}', values: "1x3" }
    promql_expr_test:
      - expr: *firing
        eval_time: 3m
        exp_samples: [{ labels: '{alertname="BreakerdShadowCircuitNotClosed",job="breakerd",route="charge"}', value: 1 }]

  - name: a hold is quiet for half an hour, and is then taken for forgotten
    interval: 1m
    input_series:
      - { series: 'breakerd_circuit_state{job="breakerd",instance="a",route="charge",state="closed"}', values: "0x32" }
      - { series: 'breakerd_circuit_forced{job="breakerd",instance="a",route="charge"}', values: "1x31 0" }
      - { series: 'up{job="breakerd",instance="a"}', values: "1x32" }
    promql_expr_test:
      - { expr: *firing, eval_time: 29m, exp_samples: [] }
      - expr: *firing
        eval_time: 31m
        exp_samples: [{ labels: '{alertname="BreakerdHoldForgotten",job="breakerd",route="charge"}', value: 1 }]
      - { expr: *firing, eval_time: 32m, exp_samples: [] }

  - name: three recoveries on one replica are flapping, and one on each of three is not
    interval: 1m
    input_series:
      - { series: 'breakerd_circuit_transitions_total{job="breakerd",instance="a",route="charge",to="closed"}', values: "0x15 1x3 2x3 3x30" }
      - { series: 'breakerd_circuit_transitions_total{job="breakerd",instance="a",route="refund",to="closed"}', values: "0x15 1x38" }
      - { series: 'breakerd_circuit_transitions_total{job="breakerd",instance="b",route="refund",to="closed"}', values: "0x15 1x38" }
      - { series: 'breakerd_circuit_transitions_total{job="breakerd",instance="c",route="refund",to="closed"}', values: "0x15 1x38" }
      - { series: 'up{job="breakerd",instance="a"}', values: "1x54" }
    promql_expr_test:
      - { expr: *firing, eval_time: 23m, exp_samples: [] }
      - expr: *firing
        eval_time: 24m
        exp_samples: [{ labels: '{alertname="BreakerdCircuitFlapping",job="breakerd",route="charge"}', value: 1 }]
      - { expr: *firing, eval_time: 40m, exp_samples: [] }

  - name: one unknown write alerts for ten minutes, also when a new pod counted it before its first scrape
    interval: 1m
    input_series:
      - { series: 'breakerd_unheard_writes_total{job="breakerd",instance="a",route="charge"}', values: "0x19 1x20" }
      - { series: 'process_start_time_seconds{job="breakerd",instance="a"}', values: "0x40" }
      - { series: 'breakerd_unheard_writes_total{job="breakerd",instance="b",route="refund"}', values: "_x20 1x20" }
      - { series: 'process_start_time_seconds{job="breakerd",instance="b"}', values: "_x20 1190x20" }
      - { series: 'up{job="breakerd",instance="a"}', values: "1x40" }
    promql_expr_test:
      - { expr: *firing, eval_time: 19m, exp_samples: [] }
      - expr: *firing
        eval_time: 21m
        exp_samples:
          - { labels: '{alertname="BreakerdWritesUnknown",job="breakerd",route="charge"}', value: 1 }
          - { labels: '{alertname="BreakerdWritesUnknown",job="breakerd",route="refund"}', value: 1 }
      - { expr: *firing, eval_time: 31m, exp_samples: [] }

  - name: a failed reload alerts once for all replicas, until the file is mended
    interval: 1m
    input_series:
      - { series: 'breakerd_reload_failed{job="breakerd",instance="a"}', values: "0 1x3 0" }
      - { series: 'breakerd_reload_failed{job="breakerd",instance="b"}', values: "0 1x3 0" }
      - { series: 'up{job="breakerd",instance="a"}', values: "1x5" }
    promql_expr_test:
      - { expr: *firing, eval_time: 2m, exp_samples: [] }
      - expr: *firing
        eval_time: 3m
        exp_samples: [{ labels: '{alertname="BreakerdReloadFailed",job="breakerd"}', value: 1 }]
      - { expr: *firing, eval_time: 5m, exp_samples: [] }

  - name: a sidecar that stays down alerts, and one missed scrape or another program's doesn't
    interval: 1m
    input_series:
      - { series: 'up{job="payments/breakerd",instance="a"}', values: "1 0 1 1 0x3" }
      - { series: 'up{job="payments/breakerd",instance="b"}', values: "1x7" }
      - { series: 'up{job="kafka",instance="c"}', values: "0x7" }
    promql_expr_test:
      - { expr: *firing, eval_time: 5m, exp_samples: [] }
      - expr: *firing
        eval_time: 6m
        exp_samples: [{ labels: '{alertname="BreakerdDown",job="payments/breakerd"}', value: 1 }]

  - name: a job whose series vanish alerts, and a rollout that replaces every pod doesn't
    interval: 1m
    input_series:
      - { series: 'up{job="payments/breakerd",instance="a"}', values: "1x2 stale" }
      - { series: 'up{job="payouts/breakerd",instance="b"}', values: "1x2 stale" }
      - { series: 'up{job="payouts/breakerd",instance="c"}', values: "_x4 1x6" }
    promql_expr_test:
      - { expr: *firing, eval_time: 7m, exp_samples: [] }
      - expr: *firing
        eval_time: 10m
        exp_samples: [{ labels: '{alertname="BreakerdMissing",job="payments/breakerd"}', value: 1 }]

  - name: a sidecar that was never scraped alerts
    interval: 1m
    input_series:
      - { series: 'up{job="kafka",instance="c"}', values: "1x6" }
    promql_expr_test:
      - expr: *firing
        eval_time: 6m
        exp_samples: [{ labels: '{alertname="BreakerdMissing"}', value: 1 }]
