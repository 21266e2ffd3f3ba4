# promtool test rules deploy/prometheus/rules_test.yml
rule_files: [rules.yml]
evaluation_interval: 1m

tests:
  - name: nothing fires for a healthy stack, even as a partition moves to another worker
    interval: 1m
    input_series:
      - {series: 'rollwatch_ready{instance="a"}', values: 1x10 stale}
      - {series: 'rollwatch_ready{instance="b"}', values: _x11 1x30}
      - {series: 'rollwatch_lag_seconds{instance="a",partition="0"}', values: 0x10 stale}
      - {series: 'rollwatch_lag_seconds{instance="b",partition="0"}', values: _x11 90 0x30}
      - series: 'rollwatch_canary_last_success_timestamp_seconds{instance="a",partition="0"}'
        values: 0+60x10 stale
      - series: 'rollwatch_canary_last_success_timestamp_seconds{instance="b",partition="0"}'
        values: _x13 780+60x30
      - {series: 'rollwatch_outbox_age_seconds{instance="b"}', values: _x11 70 0x30}
      - {series: 'rollwatch_dead_letters_total{instance="b"}', values: _x11 0x30}
      - {series: 'rollwatch_sources{instance="b"}', values: _x11 0 0 3x30}
      - {series: 'rollwatch_relay_active{instance="c",destination="d"}', values: 1x40}
      - {series: 'rollwatch_relay_active{instance="standby",destination="d"}', values: 0x40}
      - {series: 'rollwatch_relay_healthy{instance="c",destination="d"}', values: 1x9 0 0 1x30}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[1h])', eval_time: 30m, exp_samples: []}

  - name: the workers are well, and the last agent stops reporting
    interval: 1m
    input_series:
      - {series: 'rollwatch_sources{instance="a"}', values: 0x40}
      - {series: 'rollwatch_sources{instance="b"}', values: 2x19 0x20}
    promql_expr_test:
      - expr: count(ALERTS{alertname="RollwatchNobodyReporting",alertstate="firing"})
        eval_time: 19m
        exp_samples: []
      - expr: count(ALERTS{alertname="RollwatchNobodyReporting",alertstate="firing"})
        eval_time: 31m
        exp_samples: [{labels: '{}', value: 1}]

  - name: nothing is running
    interval: 1m
    input_series:
      - {series: 'rollwatch_lag_seconds{partition="0"}', values: 0 stale}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="RollwatchNoWorker"}', value: 1}
          - {labels: '{alertname="RollwatchNoRelay"}', value: 1}

  - name: a canary that stopped, one that never came, and a partition with no worker
    interval: 1m
    input_series:
      - {series: rollwatch_ready, values: 1x30}
      - {series: 'rollwatch_lag_seconds{partition="0"}', values: 0x30}
      - {series: 'rollwatch_lag_seconds{partition="1"}', values: 0x30}
      - {series: 'rollwatch_lag_seconds{partition="2"}', values: 0x30}
      - {series: 'rollwatch_lag_seconds{partition="3"}', values: 0x5 stale}
      - {series: 'rollwatch_canary_last_success_timestamp_seconds{partition="0"}', values: 0+60x30}
      - {series: 'rollwatch_canary_last_success_timestamp_seconds{partition="1"}', values: 0x30}
      - {series: 'rollwatch_canary_last_success_timestamp_seconds{partition="3"}', values: 0+60x5 stale}
    alert_rule_test:
      - alertname: RollwatchCanarySilent
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: The self-test is not coming back on 3 partitions; they may be blind.

  - name: lag, a stuck outbox, and destinations that fail or have no relay
    interval: 1m
    input_series:
      - {series: rollwatch_ready, values: 0x30}
      - {series: 'rollwatch_lag_seconds{partition="0"}', values: 0+60x30}
      - {series: 'rollwatch_canary_last_success_timestamp_seconds{partition="0"}', values: 0+60x30}
      - {series: rollwatch_outbox_age_seconds, values: 0+60x30}
      - {series: 'rollwatch_relay_active{destination="siem"}', values: 1x30}
      - {series: 'rollwatch_relay_active{destination="pager"}', values: 0x30}
      - {series: 'rollwatch_relay_healthy{destination="siem"}', values: 0x30}
      - {series: 'rollwatch_relay_healthy{destination="siem",instance="standby"}', values: 1x30}
      - {series: 'rollwatch_relay_waiting_seconds{destination="siem"}', values: 0+60x30}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="RollwatchLagging"}', value: 1}
          - {labels: '{alertname="RollwatchOutboxStuck"}', value: 1}
          - {labels: '{alertname="RollwatchDestinationFailing"}', value: 2}
          - {labels: '{alertname="RollwatchDestinationBehind"}', value: 1}

  - name: a counter fires when it moves or starts above zero, and then clears
    interval: 1m
    input_series:
      - {series: 'rollwatch_dead_letters_total{instance="old"}', values: &moves 0x20 3x40}
      - {series: 'rollwatch_dead_letters_total{instance="new"}', values: &starts _x20 3x40}
      - {series: 'rollwatch_expired_records_total{instance="old"}', values: *moves}
      - {series: 'rollwatch_expired_records_total{instance="new"}', values: *starts}
      - {series: 'rollwatch_forced_evictions_total{instance="old"}', values: *moves}
      - {series: 'rollwatch_forced_evictions_total{instance="new"}', values: *starts}
      - {series: 'rollwatch_engine_faults_total{instance="old"}', values: *moves}
      - {series: 'rollwatch_engine_faults_total{instance="new"}', values: *starts}
      - {series: 'rollwatch_relay_dead_letters_total{instance="old"}', values: *moves}
      - {series: 'rollwatch_relay_dead_letters_total{instance="new"}', values: *starts}
      - {series: 'rollwatch_relay_expired_total{instance="old"}', values: *moves}
      - {series: 'rollwatch_relay_expired_total{instance="new"}', values: *starts}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{severity="warning"})
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="RollwatchDeadLetters"}', value: 2}
          - {labels: '{alertname="RollwatchEventsExpired"}', value: 2}
          - {labels: '{alertname="RollwatchShortOfMemory"}', value: 2}
          - {labels: '{alertname="RollwatchEngineFault"}', value: 2}
          - {labels: '{alertname="RollwatchAlertsRejected"}', value: 2}
          - {labels: '{alertname="RollwatchAlertsExpired"}', value: 2}
      - {expr: 'ALERTS{severity="warning"}', eval_time: 45m, exp_samples: []}
