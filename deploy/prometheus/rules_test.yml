# promtool test rules deploy/prometheus/rules_test.yml
rule_files: [rules.yml]
evaluation_interval: 30s
tests:
  - name: a model is down, once for two servers and with its cause, unless it may be
    interval: 30s
    input_series:
      - {series: 'rollbook_model_ready{job="r",instance="a",namespace="prod",model="llama"}', values: 1 0x4 1}
      - {series: 'rollbook_model_ready{job="r",instance="b",namespace="prod",model="llama"}', values: 1 0x4 1}
      - series: >-
          rollbook_model_cause_info{job="r",instance="a",namespace="prod",model="llama",
          worker="prod.a.b/1",url="http://n:1",state="gone",exit_status="137"}
        values: _ 1x4
      - {series: 'rollbook_model_ready{job="r",namespace="prod",model="parked"}', values: 0x6}
      - {series: 'rollbook_model_min_ready_workers{job="r",namespace="prod",model="parked",role="aggregated"}', values: 0x6}
      - {series: 'rollbook_model_ready{job="r",namespace="prod",model="new"}', values: _ 0x4 1}
    alert_rule_test:
      - {eval_time: 30s, alertname: RollbookModelDown}
      - eval_time: 1m
        alertname: RollbookModelDown
        exp_alerts:
          - exp_labels: {severity: critical, job: r, namespace: prod, model: llama}
            exp_annotations:
              summary: llama in prod is down
              description: >-
                prod.a.b/1 at http://n:1: gone, after exit status 137. See `rollbook models` and `rollbook events`.
          - exp_labels: {severity: critical, job: r, namespace: prod, model: new}
            exp_annotations:
              summary: new in prod is down
              description: See `rollbook models` and `rollbook events`.
      - {eval_time: 3m, alertname: RollbookModelDown}

  - name: a model is below its minimum, until it is down
    interval: 1m
    input_series:
      - {series: 'rollbook_model_ready{job="r",namespace="prod",model="llama"}', values: 1x7 0}
      - {series: 'rollbook_model_ready_workers{job="r",namespace="prod",model="llama",role="decode"}', values: 3 2x6 0}
      - {series: 'rollbook_model_min_ready_workers{job="r",namespace="prod",model="llama",role="decode"}', values: 3x8}
      - {series: 'rollbook_model_ready_workers{job="r",namespace="prod",model="llama",role="prefill"}', values: 3x8}
      - {series: 'rollbook_model_min_ready_workers{job="r",namespace="prod",model="llama",role="prefill"}', values: 3x8}
    alert_rule_test:
      - {eval_time: 5m, alertname: RollbookModelBelowMinimum}
      - eval_time: 6m
        alertname: RollbookModelBelowMinimum
        exp_alerts:
          - exp_labels: {severity: warning, job: r, namespace: prod, model: llama, role: decode}
            exp_annotations:
              summary: llama in prod is below its minimum, with 2 decode workers
              description: See `rollbook models` and `rollbook events`.
      - {eval_time: 8m, alertname: RollbookModelBelowMinimum}

  - name: a view is stale, and then its server is gone
    interval: 1m
    input_series:
      - {series: 'rollbook_live{job="r",instance="a"}', values: 1 0 0 stale}
    alert_rule_test:
      - {eval_time: 1m, alertname: RollbookViewStale}
      - eval_time: 2m
        alertname: RollbookViewStale
        exp_alerts:
          - exp_labels: {severity: critical, job: r, instance: a}
            exp_annotations:
              summary: etcd does not confirm the view of a
              description: Its other metrics may be out of date. See `rollbook doctor`.
      - {eval_time: 4m, alertname: RollbookServeAbsent}
      - eval_time: 5m
        alertname: RollbookServeAbsent
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No `rollbook serve` is being scraped
              description: None of the other alerts can fire.

  - name: a frontend lags
    interval: 1m
    input_series:
      - {series: 'rollbook_frontend_lag_seconds{job="r",kind="pool",host="gw-1",name="gateway"}', values: 0 40 100}
      - {series: 'rollbook_frontend_lag_seconds{job="r",kind="poller",host="gw-2",name="traefik"}', values: 5 5 5}
    alert_rule_test:
      - {eval_time: 1m, alertname: RollbookFrontendLagging}
      - eval_time: 2m
        alertname: RollbookFrontendLagging
        exp_alerts:
          - exp_labels: {severity: warning, job: r, kind: pool, host: gw-1, name: gateway}
            exp_annotations:
              summary: The pool on gw-1 has not applied a cordon for 1m 40s
              description: It may still send requests there, and it holds drains up. See `rollbook frontends`.

  - name: a worker flaps
    interval: 1m
    input_series:
      - {series: 'rollbook_worker_recent_falls{job="r",worker="prod.a.b/1",namespace="prod",model="llama"}', values: 1 2 3}
    alert_rule_test:
      - {eval_time: 1m, alertname: RollbookWorkerFlapping}
      - eval_time: 2m
        alertname: RollbookWorkerFlapping
        exp_alerts:
          - exp_labels: {severity: warning, job: r, worker: prod.a.b/1, namespace: prod, model: llama}
            exp_annotations:
              summary: prod.a.b/1 has failed 3 times in 15 minutes
              description: See `rollbook events --worker prod.a.b/1`.

  - name: a cordon is forgotten
    interval: 4m
    input_series:
      - series: 'rollbook_worker_cordon_timestamp_seconds{job="r",worker="prod.a.b/1",namespace="prod",model="llama"}'
        values: 60x400
    alert_rule_test:
      - {eval_time: 24h, alertname: RollbookCordonForgotten}
      - eval_time: 25h
        alertname: RollbookCordonForgotten
        exp_alerts:
          - exp_labels: {severity: info, job: r, worker: prod.a.b/1, namespace: prod, model: llama}
            exp_annotations:
              summary: prod.a.b/1 has been cordoned for more than a day
              description: '`rollbook explain prod.a.b/1` says by whom, and why.'
