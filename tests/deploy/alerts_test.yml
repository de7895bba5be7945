# For `promtool test rules`. In each case, one fleet has the trouble and the others only look so.
rule_files:
  - ../../deploy/prometheus/alerts.yml
evaluation_interval: 1m

tests:
  - name: the hit rate falls from 80% to 10% after an hour
    interval: 1m
    input_series:
      - series: warmfleet_prompt_tokens_total{fleet="fallen", instance="a", outcome="hit_local"}
        values: 0+8000x60 481000+1000x30
      - series: warmfleet_prompt_tokens_total{fleet="fallen", instance="a", outcome="miss_new"}
        values: 0+2000x60 129000+9000x30
      - series: warmfleet_prompt_tokens_total{fleet="restarted", instance="b", outcome="hit_local"}
        values: 0+8000x60 8000+8000x30
      - series: warmfleet_prompt_tokens_total{fleet="restarted", instance="b", outcome="miss_new"}
        values: 0+2000x60 2000+2000x30
      - series: warmfleet_prompt_tokens_total{fleet="quiet", instance="c", outcome="hit_local"}
        values: 0+8000x60 480000+0x30
      - series: warmfleet_prompt_tokens_total{fleet="quiet", instance="c", outcome="miss_new"}
        values: 0+2000x60 120020+20x30
      - series: warmfleet_prompt_tokens_total{fleet="unshared", instance="d", outcome="hit_local"}
        values: 0+300x60 18000+0x30
      - series: warmfleet_prompt_tokens_total{fleet="unshared", instance="d", outcome="miss_new"}
        values: 0+9700x91
    alert_rule_test:
      - {alertname: WarmfleetHitRateCollapsed, eval_time: 68m, exp_alerts: []}
      - alertname: WarmfleetHitRateCollapsed
        eval_time: 80m
        exp_alerts:
          - exp_labels: {fleet: fallen, severity: warning}
            exp_annotations:
              summary: >-
                Fleet fallen reuses less than half its usual share of prompt tokens.
                See "Misses by cause".

  - name: evicted tokens are weighed over all of a fleet's gateways
    interval: 1m
    input_series:
      - series: warmfleet_prompt_tokens_total{fleet="small", instance="a", outcome="miss_evicted"}
        values: 0+3000x30
      - series: warmfleet_prompt_tokens_total{fleet="small", instance="b", outcome="hit_local"}
        values: 0+7000x30
      - series: warmfleet_prompt_tokens_total{fleet="roomy", instance="c", outcome="miss_evicted"}
        values: 0+1000x30
      - series: warmfleet_prompt_tokens_total{fleet="roomy", instance="d", outcome="hit_local"}
        values: 0+9000x30
    alert_rule_test:
      - {alertname: WarmfleetCacheThrashing, eval_time: 10m, exp_alerts: []}
      - alertname: WarmfleetCacheThrashing
        eval_time: 25m
        exp_alerts:
          - exp_labels: {fleet: small, severity: warning}
            exp_annotations:
              summary: >-
                Fleet small computes over 20% of its prompt tokens again after evicting them.
                See "Capacity curve".

  - name: two gateways that show the same two repairs do not make four
    interval: 1m
    input_series:
      - series: warmfleet_index_repairs_total{fleet="drifting", instance="a", cause="drift"}
        values: 0+1x30
      - series: warmfleet_index_lag_seconds{fleet="lagging", instance="b"}
        values: 3+0x30
      - series: warmfleet_index_repairs_total{fleet="sound", instance="c", cause="drift"}
        values: 0+0x9 2+0x20
      - series: warmfleet_index_repairs_total{fleet="sound", instance="d", cause="drift"}
        values: 0+0x9 2+0x20
    alert_rule_test:
      - alertname: WarmfleetIndexDrifting
        eval_time: 20m
        exp_alerts:
          - exp_labels: {fleet: drifting, severity: warning}
            exp_annotations:
              summary: >-
                The index of fleet drifting lags behind the workers' caches, or keeps differing
                from them.
          - exp_labels: {fleet: lagging, severity: warning}
            exp_annotations:
              summary: >-
                The index of fleet lagging lags behind the workers' caches, or keeps differing
                from them.

  - name: a worker that stays down is named once, and one that restarts once is not
    interval: 1m
    input_series:
      - series: warmfleet_worker_up{fleet="blue", instance="a", worker="0"}
        values: 1 0+0x10
      - series: warmfleet_worker_up{fleet="blue", instance="b", worker="0"}
        values: 1 0+0x10
      - series: warmfleet_worker_up{fleet="green", instance="c", worker="0"}
        values: 1+0x7 0 0 0 1
      - series: warmfleet_worker_restarts_total{fleet="green", instance="c", worker="0"}
        values: 0+0x7 1+0x3
      - series: warmfleet_worker_restarts_total{fleet="green", instance="c", worker="1"}
        values: 0+1x10
    alert_rule_test:
      - alertname: WarmfleetWorkerDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {fleet: blue, worker: "0", severity: critical}
            exp_annotations:
              summary: Worker 0 of fleet blue is not serving. `warmfleet status` says why.
      - alertname: WarmfleetWorkerRestarting
        eval_time: 10m
        exp_alerts:
          - exp_labels: {fleet: green, worker: "1", severity: warning}
            exp_annotations:
              summary: Worker 1 of fleet green keeps being replaced.

  - name: one gateway's trouble is not the controller's
    interval: 1m
    input_series:
      - series: warmfleet_controller_up{fleet="blue", instance="a"}
        values: 0+0x10
      - series: warmfleet_status_up{fleet="green", instance="b"}
        values: 0+0x10
      - series: warmfleet_status_up{fleet="green", instance="c"}
        values: 1+0x10
      - series: up{job="warmfleet", instance="d"}
        values: 0+0x10
      - series: up{job="other", instance="e"}
        values: 0+0x10
    alert_rule_test:
      - alertname: WarmfleetControllerDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {fleet: blue, severity: critical}
            exp_annotations:
              summary: The controller of fleet blue is down, or no gateway can reach it.
      - alertname: WarmfleetGatewayDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: warmfleet, instance: d, severity: critical}
            exp_annotations:
              summary: The gateway at d does not answer.

  - name: lasting refusals or long queues are overload; a burst or bad requests are not
    interval: 1m
    input_series:
      - series: warmfleet_refusals_total{fleet="full", instance="a", reason="overloaded"}
        values: 0+5x10
      - series: warmfleet_refusals_total{fleet="calm", instance="b", reason="overloaded"}
        values: 0+0x8 50 50
      - series: warmfleet_refusals_total{fleet="calm", instance="b", reason="invalid"}
        values: 0+5x10
      - series: warmfleet_request_queue_time_seconds_bucket{fleet="slow", instance="c", le="10.0"}
        values: 0+5x10
      - series: warmfleet_request_queue_time_seconds_bucket{fleet="slow", instance="c", le="60.0"}
        values: 0+10x10
      - series: warmfleet_request_queue_time_seconds_bucket{fleet="slow", instance="c", le="+Inf"}
        values: 0+10x10
    alert_rule_test:
      - alertname: WarmfleetOverloaded
        eval_time: 10m
        exp_alerts:
          - exp_labels: {fleet: full, severity: warning}
            exp_annotations:
              summary: Fleet full turns requests away, or keeps a tenth of them waiting for over 10 s.
          - exp_labels: {fleet: slow, severity: warning}
            exp_annotations:
              summary: Fleet slow turns requests away, or keeps a tenth of them waiting for over 10 s.
