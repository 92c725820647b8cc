# Example Prometheus rules, for a scrape job called "afterword". Adjust the thresholds to your traffic.
# The metrics are described in operations.md.
groups:
  - name: afterword
    rules:
      # While no instance is up, the other alerts have no metrics and cannot fire.
      - alert: AfterwordDown
        expr: absent(up{job="afterword"} == 1)
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: No instance of Afterword answers.

      - alert: AfterwordDatabaseDown
        expr: afterword_database_up == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} cannot reach the database."

      - alert: AfterwordStalled
        expr: afterword_stalled == 1
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} makes no progress with {{ $labels.capture }} {{ $labels.sink }}."
          description: "`afterword status` gives the cause."

      - alert: AfterwordSinkUnserved
        expr: >-
          max by (job, sink) (afterword_sink_instances) == 0
          and max by (job, sink) (afterword_backlog_events) > 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: Events wait for {{ $labels.sink }}, and no instance delivers to it.
          description: "If it is missing from the configuration, `afterword status` shows when it will be retired."

      - alert: AfterwordDeliveryLate
        expr: max by (job, sink) (afterword_oldest_event_seconds) > 300
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: An event for {{ $labels.sink }} has waited {{ $value | humanizeDuration }}.
          description: "`afterword events list --sink {{ $labels.sink }}` shows the latest events and their errors."

      - alert: AfterwordSinkOutage
        expr: >-
          sum by (job, sink) (rate(afterword_outage_requests_total[10m])) > 0
          and sum by (job, sink) (rate(afterword_delivered_events_total[10m])) == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.sink }} is down or overloaded, and accepts nothing."

      - alert: AfterwordDeadLetters
        expr: max by (job, sink) (afterword_dead_events) > 0
        labels:
          severity: warning
        annotations:
          summary: "Dead letters for {{ $labels.sink }}: {{ $value }}."
          description: "`afterword events list --dead --sink {{ $labels.sink }}` shows them. Replay or discard them."

      - alert: AfterwordReviewWaiting
        expr: max by (job) (afterword_oldest_review_seconds) > 300
        labels:
          severity: warning
        annotations:
          summary: A change set awaits review, and its events are held.
          description: "`afterword changes list --state held` shows it."

      - alert: AfterwordLogStopped
        expr: max by (job) (afterword_log_up) == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: The log is not being read, or not for every table.
          description: "`afterword status` gives the cause."

      - alert: AfterwordLogRetained
        expr: max by (job) (afterword_log_past_warn_lag) == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The slot keeps more of the server's log than `warn-lag`.

      - alert: AfterwordReloadFailed
        expr: afterword_reload_failed == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} could not reload, and runs on its old settings."
          description: "`afterword check` shows the problems, and the log a change that takes a restart."
