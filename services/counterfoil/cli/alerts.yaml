# Prometheus alert rules for Counterfoil. The thresholds are starting points.
# Every process of a job reports the same figures for its database, hence `max by`.
groups:
  - name: counterfoil
    rules:
      - alert: CounterfoilOldestUnsent
        expr: max by (job, database) (counterfoil_outbox_oldest_unsent_seconds) > 60
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "A committed message has waited {{ $value | humanizeDuration }} to be published."
          runbook_url: docs/runbook.md#oldest-unsent

      - alert: CounterfoilNoRelay
        expr: max by (job, database) (counterfoil_relay_active) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No relay is active on the {{ $labels.database }} database."
          runbook_url: docs/runbook.md#no-relay

      - alert: CounterfoilLag
        expr: >-
          sum by (job, database, consumer) (max by (job, database, consumer, topic, partition) (counterfoil_consumer_lag))
          > 10000
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.consumer }} is {{ $value | humanize }} messages behind."
          runbook_url: docs/runbook.md#lag

      # On a quiet topic, one stuck payment never adds up to a large lag.
      - alert: CounterfoilStalled
        expr: >-
          max by (job, database, consumer) (counterfoil_consumer_lag > 0 and changes(counterfoil_consumer_position[3m]) == 0)
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.consumer }} has messages waiting in a partition, and is not moving."
          runbook_url: docs/runbook.md#stalled

      - alert: CounterfoilRecordsExpiring
        expr: max by (job, database, consumer, topic) (counterfoil_consumer_expiring) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Kafka's retention will delete records of {{ $labels.topic }} that {{ $labels.consumer }} has not read."
          runbook_url: docs/runbook.md#records-expiring

      - alert: CounterfoilStoppedPartition
        expr: max by (job, database, consumer) (counterfoil_stopped_partitions) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.consumer }} stopped reading, because messages or their effects may have been lost."
          runbook_url: docs/runbook.md#stopped-partition

      - alert: CounterfoilDeadLetters
        expr: max by (job, database, owner) (counterfoil_dead_letters) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.owner }} has dead letters: {{ $value }}. Each holds up its key."
          runbook_url: docs/runbook.md#dead-letters

      # What the relay parks for a missing topic is retried for ever, and is neither unsent nor dead.
      - alert: CounterfoilLongRetries
        expr: >-
          max by (job, database, owner) (counterfoil_parked_oldest_seconds) > 900
          and max by (job, database, owner) (counterfoil_parked{state="retrying"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.owner }} is still retrying, with a message parked for {{ $value | humanizeDuration }}."
          runbook_url: docs/runbook.md#long-retries

      - alert: CounterfoilHolds
        expr: max by (job, database) (counterfoil_holds) > 0
        labels: {severity: critical}
        annotations:
          summary: "Outside calls whose outcome only a person can tell: {{ $value }}."
          runbook_url: docs/runbook.md#holds

      # Not only the scheduled: a worker that died for good leaves its calls unknown, and they never become holds.
      - alert: CounterfoilEffectsWaiting
        expr: max by (job, database, type) (counterfoil_effects_oldest_seconds{state!="held"}) > 900
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A {{ $labels.type }} has no outcome, {{ $value | humanizeDuration }} after it was scheduled."
          runbook_url: docs/runbook.md#effects-waiting

      # Conflicts are kept for good, so this fires for an hour after each new one.
      - alert: CounterfoilConflicts
        expr: >-
          max by (job, database, consumer) (counterfoil_conflicts)
          - min by (job, database, consumer) (min_over_time(counterfoil_conflicts[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Operation keys came to {{ $labels.consumer }} again with another payload: {{ $value }} in an hour."
          runbook_url: docs/runbook.md#conflicts

      - alert: CounterfoilNotReady
        expr: counterfoil_worker_ready == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} on {{ $labels.instance }} is making no progress."
          runbook_url: docs/runbook.md#not-ready

      - alert: CounterfoilKafkaUnreachable
        expr: max by (job, database) (counterfoil_kafka_up) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Kafka does not answer, so lag is unknown."
          runbook_url: docs/runbook.md#kafka-unreachable

      - alert: CounterfoilStaleMetrics
        expr: min by (job, database) (counterfoil_backlog_age_seconds) > 120
        labels: {severity: critical}
        annotations:
          summary: "The {{ $labels.database }} database has not been read for {{ $value | humanizeDuration }}."
          runbook_url: docs/runbook.md#stale-metrics

      - alert: CounterfoilNoMetrics
        expr: >-
          (count by (job) (count_over_time(counterfoil_database_up[6h])) unless count by (job) (counterfoil_database_up))
          or absent_over_time(counterfoil_database_up[6h])
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No process is reporting, so no other alert can fire for it."
          runbook_url: docs/runbook.md#no-metrics
