groups:
  - name: agent-reach
    rules:
      - alert: ReachRequestsNeedAPerson
        expr: max by (status) (reach_open_requests{status=~"dead|unknown|stuck"}) > 0
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "Requests are {{ $labels.status }}. See: agent-reach list --status {{ $labels.status }}"
      - alert: ReachNothingIsSent
        expr: |
          sum(increase(reach_submits_total{outcome="accepted"}[5m])) > 0
          unless sum(increase(reach_accepted_total[5m])) > 0
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "Requests are accepted, but no worker processes them."
      - alert: ReachBacklog
        expr: sum(max by (status) (reach_open_requests{status=~"pending|retrying"})) > 1000
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "Over 1,000 requests are pending or retrying."
      - alert: ReachChannelFailing
        expr: |
          sum by (channel) (rate(reach_attempts_total{outcome=~"retry|refused|unknown"}[5m]))
          / sum by (channel) (rate(reach_attempts_total[5m])) > 0.5
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "Most attempts on {{ $labels.channel }} fail."
      - alert: ReachLedgerSlow
        expr: histogram_quantile(0.99, sum by (le) (rate(reach_ledger_seconds_bucket[5m]))) > 0.05
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "The send ledger's p99 is over 50 ms. Check Redis and the workers' CPU usage."
      - alert: ReachRedisDown
        expr: sum(increase(reach_faults_total{kind="redis_down"}[2m])) > 0
        for: 3m
        labels: {severity: page}
        annotations:
          summary: "Redis is unavailable. Sends continue, but an interrupted send has an unknown outcome."
      - alert: ReachPayloadKeyMissing
        # A key goes missing at a restart, so the counter can increase before it is first scraped.
        expr: |
          sum(
            increase(reach_faults_total{kind="payload_key_missing"}[15m]) > 0
            or (reach_faults_total{kind="payload_key_missing"} unless reach_faults_total offset 15m)
          ) > 0
        labels: {severity: page}
        annotations:
          summary: "Requests are blocked by a key that is missing from payload_keys. Restore the key."
      - alert: ReachManyCompensations
        expr: sum(rate(reach_compensations_total[30m])) / sum(rate(reach_accepted_total{form="saga"}[30m])) > 0.2
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "More than one step is compensated for every five sagas."
      - alert: ReachManyDuplicates
        expr: sum(rate(reach_submits_total{outcome!="accepted"}[10m])) / sum(rate(reach_submits_total[10m])) > 0.5
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "Most submissions reuse a key. An agent may be looping."
