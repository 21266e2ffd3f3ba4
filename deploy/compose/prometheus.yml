global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [rules.yml]

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["alertmanager:9093"]

# Compose's DNS has an address for each replica.
scrape_configs:
  - job_name: rollwatch-worker
    dns_sd_configs:
      - {names: [worker], type: A, port: 9464}
  - job_name: rollwatch-relay
    dns_sd_configs:
      - {names: [relay], type: A, port: 9465}
