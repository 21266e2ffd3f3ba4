route:
  receiver: on-call
  # Each of the relay's pages is a group of its own, so none waits for another's group_interval.
  group_by: [alertname, page]
  group_wait: 5s

receivers:
  # It notifies nobody until you add your pager here. Alerts show at http://127.0.0.1:9093.
  - name: on-call
