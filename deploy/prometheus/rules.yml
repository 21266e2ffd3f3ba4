# Alerts about the monitor itself. What to do for each is under its name in docs/operations.md.
#
# A counter's rule also fires for a series that is new and already above zero: `increase` cannot
# see what a process counted before it was first scraped.
groups:
  - name: rollwatch-workers
    rules:
      - alert: RollwatchNoWorker
        expr: absent(rollwatch_ready)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No worker is running, so no rollback is being checked.

      - alert: RollwatchCanarySilent
        # Every partition seen today, so that one which has lost its worker still counts.
        expr: |
          count(
            max by (partition) (last_over_time(rollwatch_lag_seconds[1d]))
            unless on (partition)
            (time() - max_over_time(rollwatch_canary_last_success_timestamp_seconds[5m]) < 120)
          )
          unless absent(rollwatch_ready)
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: The self-test is not coming back on {{ $value }} partitions; they may be blind.

      - alert: RollwatchNobodyReporting
        expr: sum(rollwatch_sources) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: No agent is reporting, so there is nothing to check.

      - alert: RollwatchOutboxStuck
        expr: rollwatch_outbox_age_seconds > 60
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A worker has found something and cannot publish it.

      - alert: RollwatchLagging
        expr: max(rollwatch_lag_seconds) > 60
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A worker last caught up with the events {{ $value | humanizeDuration }} ago.

      - alert: RollwatchDeadLetters
        expr: |
          increase(rollwatch_dead_letters_total[15m]) > 0
          or (rollwatch_dead_letters_total > 0 unless rollwatch_dead_letters_total offset 15m)
        labels: {severity: warning}
        annotations:
          summary: Records on the events topic could not be read, so they were not checked.

      - alert: RollwatchEventsExpired
        expr: |
          increase(rollwatch_expired_records_total[15m]) > 0
          or (rollwatch_expired_records_total > 0 unless rollwatch_expired_records_total offset 15m)
        labels: {severity: warning}
        annotations:
          summary: Kafka deleted events before a worker had read them.

      - alert: RollwatchShortOfMemory
        expr: |
          increase(rollwatch_forced_evictions_total[15m]) > 0
          or (rollwatch_forced_evictions_total > 0 unless rollwatch_forced_evictions_total offset 15m)
        labels: {severity: warning}
        annotations:
          summary: A worker has to evict more than settled history, to stay within memory_budget or redis_budget.

      - alert: RollwatchEngineFault
        expr: |
          increase(rollwatch_engine_faults_total[15m]) > 0
          or (rollwatch_engine_faults_total > 0 unless rollwatch_engine_faults_total offset 15m)
        labels: {severity: warning}
        annotations:
          summary: A bug in rollwatch left a namespace unverified.

  - name: rollwatch-relay
    rules:
      - alert: RollwatchNoRelay
        expr: absent(rollwatch_relay_active == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No relay is delivering, so an incident would page nobody.

      - alert: RollwatchDestinationFailing
        # A standby is healthy, and says nothing about the destination.
        expr: |
          min by (destination) (rollwatch_relay_healthy) == 0
          or max by (destination) (rollwatch_relay_active) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Alerts are not getting through to {{ $labels.destination }}.

      - alert: RollwatchDestinationBehind
        expr: max by (destination) (rollwatch_relay_waiting_seconds) > 600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Alerts for {{ $labels.destination }} are {{ $value | humanizeDuration }} late.

      - alert: RollwatchAlertsRejected
        expr: |
          increase(rollwatch_relay_dead_letters_total[15m]) > 0
          or (rollwatch_relay_dead_letters_total > 0 unless rollwatch_relay_dead_letters_total offset 15m)
        labels: {severity: warning}
        annotations:
          summary: Alerts for {{ $labels.destination }} went to the dead-letter topic.

      - alert: RollwatchAlertsExpired
        expr: |
          increase(rollwatch_relay_expired_total[15m]) > 0
          or (rollwatch_relay_expired_total > 0 unless rollwatch_relay_expired_total offset 15m)
        labels: {severity: warning}
        annotations:
          summary: Kafka deleted alerts before {{ $labels.destination }} had them.
