# Alerts on the /metrics of `rollbook serve`. docs/paging.md says what to do about each.
# Several servers of one fleet belong in one job, and then raise each alert once.
groups:
  - name: rollbook
    rules:
      - alert: RollbookModelDown
        # A model that is declared with `min_ready: 0` may be down.
        expr: |
          min by (job, namespace, model) (rollbook_model_ready) == 0
          unless on (job, namespace, model) rollbook_model_min_ready_workers == 0
        for: 30s
        labels:
          severity: critical
        annotations:
          summary: '{{ $labels.model }} in {{ $labels.namespace }} is down'
          description: &cause >-
            {{ with printf "rollbook_model_cause_info{job=%q,namespace=%q,model=%q}"
            $labels.job $labels.namespace $labels.model | query }}{{ with (first .).Labels -}}
            {{ .worker }} at {{ .url }}: {{ .state }}{{ with .exit_status }}, after exit status {{ . }}{{ end }}.
            {{ end }}{{ end }}See `rollbook models` and `rollbook events`.

      - alert: RollbookModelBelowMinimum
        expr: |
          min by (job, namespace, model, role) (
            rollbook_model_ready_workers < rollbook_model_min_ready_workers
            and ignoring (role) rollbook_model_ready == 1
          )
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.model }} in {{ $labels.namespace }} is below its minimum, with
            {{ $value }} {{ $labels.role }} workers
          description: *cause

      - alert: RollbookViewStale
        expr: rollbook_live == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: 'etcd does not confirm the view of {{ $labels.instance }}'
          description: Its other metrics may be out of date. See `rollbook doctor`.

      - alert: RollbookServeAbsent
        expr: absent(rollbook_live)
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: No `rollbook serve` is being scraped
          description: None of the other alerts can fire.

      - alert: RollbookFrontendLagging
        expr: max by (job, kind, host, name) (rollbook_frontend_lag_seconds) > 30
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: 'The {{ $labels.kind }} on {{ $labels.host }} has not applied a cordon for {{ humanizeDuration $value }}'
          description: It may still send requests there, and it holds drains up. See `rollbook frontends`.

      - alert: RollbookWorkerFlapping
        expr: max by (job, worker, namespace, model) (rollbook_worker_recent_falls) >= 3
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.worker }} has failed {{ $value }} times in 15 minutes'
          description: 'See `rollbook events --worker {{ $labels.worker }}`.'

      - alert: RollbookCordonForgotten
        expr: time() - min by (job, worker, namespace, model) (rollbook_worker_cordon_timestamp_seconds) > 86400
        labels:
          severity: info
        annotations:
          summary: '{{ $labels.worker }} has been cordoned for more than a day'
          description: '`rollbook explain {{ $labels.worker }}` says by whom, and why.'
