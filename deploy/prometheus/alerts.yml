# A gateway's own series are added up; those that every gateway repeats are taken by `max`.
groups:
  - name: warmfleet-cache
    rules:
      - record: fleet_outcome:warmfleet_prompt_tokens:rate5m
        expr: sum by (fleet, outcome) (rate(warmfleet_prompt_tokens_total[5m]))

      - record: fleet:warmfleet_prompt_tokens:rate5m
        expr: sum by (fleet) (fleet_outcome:warmfleet_prompt_tokens:rate5m)

      - record: fleet:warmfleet_hit_rate:ratio_rate5m
        expr: >-
          sum by (fleet) (fleet_outcome:warmfleet_prompt_tokens:rate5m{outcome=~"hit_.*"})
          / fleet:warmfleet_prompt_tokens:rate5m

      - record: fleet:warmfleet_hit_rate:ratio_rate6h
        expr: >-
          sum by (fleet) (
            sum_over_time(fleet_outcome:warmfleet_prompt_tokens:rate5m{outcome=~"hit_.*"}[6h])
          )
          / sum_over_time(fleet:warmfleet_prompt_tokens:rate5m[6h])

      - alert: WarmfleetHitRateCollapsed
        expr: >-
          fleet:warmfleet_hit_rate:ratio_rate5m < fleet:warmfleet_hit_rate:ratio_rate6h / 2
          and fleet:warmfleet_hit_rate:ratio_rate6h > 0.1
          and fleet:warmfleet_prompt_tokens:rate5m > 10
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            Fleet {{ $labels.fleet }} reuses less than half its usual share of prompt tokens.
            See "Misses by cause".

      - alert: WarmfleetCacheThrashing
        expr: >-
          sum by (fleet) (fleet_outcome:warmfleet_prompt_tokens:rate5m{outcome="miss_evicted"})
          / fleet:warmfleet_prompt_tokens:rate5m > 0.2
          and fleet:warmfleet_prompt_tokens:rate5m > 10
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: >-
            Fleet {{ $labels.fleet }} computes over 20% of its prompt tokens again after evicting
            them. See "Capacity curve".

      - alert: WarmfleetIndexDrifting
        expr: >-
          max by (fleet) (increase(warmfleet_index_repairs_total{cause="drift"}[15m])) > 2.5
          or max by (fleet) (warmfleet_index_lag_seconds) > 2
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            The index of fleet {{ $labels.fleet }} lags behind the workers' caches, or keeps
            differing from them.

  - name: warmfleet-serving
    rules:
      - alert: WarmfleetWorkerDown
        expr: max by (fleet, worker) (warmfleet_worker_up) == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: >-
            Worker {{ $labels.worker }} of fleet {{ $labels.fleet }} is not serving.
            `warmfleet status` says why.

      - alert: WarmfleetWorkerRestarting
        expr: max by (fleet, worker) (increase(warmfleet_worker_restarts_total[15m])) > 2.5
        labels:
          severity: warning
        annotations:
          summary: Worker {{ $labels.worker }} of fleet {{ $labels.fleet }} keeps being replaced.

      - alert: WarmfleetControllerDown
        expr: >-
          max by (fleet) (warmfleet_controller_up) == 0
          or max by (fleet) (warmfleet_status_up) == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: The controller of fleet {{ $labels.fleet }} is down, or no gateway can reach it.

      - alert: WarmfleetGatewayDown
        expr: up{job="warmfleet"} == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: The gateway at {{ $labels.instance }} does not answer.

      - alert: WarmfleetOverloaded
        expr: >-
          sum by (fleet) (rate(warmfleet_refusals_total{reason="overloaded"}[2m])) > 0
          or histogram_quantile(
            0.9, sum by (fleet, le) (rate(warmfleet_request_queue_time_seconds_bucket[2m]))
          ) > 10
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            Fleet {{ $labels.fleet }} turns requests away, or keeps a tenth of them waiting for
            over 10 s.
