# Run these with `promtool test rules alerts.test.yml`.
# Samples are a minute apart. Server a should fire each alert, and server b is a near miss.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: one server stays down, and another comes back
    interval: 1m
    input_series:
      - { series: 'up{job="fp4serve", instance="a"}', values: 1 0x5 }
      - { series: 'up{job="fp4serve", instance="b"}', values: 1 0 0 1x3 }
      - { series: 'up{job="fp4serve-experts", instance="a"}', values: 1 0x5 }
    alert_rule_test:
      - { alertname: Fp4serveDown, eval_time: 2m }
      - alertname: Fp4serveDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: { severity: critical, job: fp4serve, instance: a }
            exp_annotations:
              summary: a does not answer.
              action: Read the end of its log, and run `fp4serve doctor` on its GPU.

  - name: one target goes, and then the last
    interval: 1m
    input_series:
      - { series: 'up{job="fp4serve", instance="a"}', values: 1x4 stale }
      - { series: 'up{job="fp4serve", instance="b"}', values: 1x79 stale }
      - { series: 'up{job="other", instance="c"}', values: 1x90 }
    alert_rule_test:
      - { alertname: Fp4serveFewerServers, eval_time: 14m }
      - alertname: Fp4serveFewerServers
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations:
              summary: Servers have gone in the last hour, leaving 1.
              action: Unless you scaled down, look for pods that are waiting for a GPU.
      - { alertname: Fp4serveFewerServers, eval_time: 70m }
      - { alertname: Fp4serveAbsent, eval_time: 84m }
      - alertname: Fp4serveAbsent
        eval_time: 85m
        exp_alerts:
          - exp_labels: { severity: critical, job: fp4serve }
            exp_annotations:
              summary: Prometheus knows of no server.
              action: Check that servers are running, and that their job is named fp4serve.

  - name: one model never loads, and another takes 20 minutes
    interval: 1m
    input_series:
      - { series: 'up{job="fp4serve", instance="a"}', values: 1x40 }
      - { series: 'up{job="fp4serve", instance="b"}', values: 1x40 }
      - { series: 'up{job="fp4serve", instance="down"}', values: 0x40 }
      - series: fp4serve_server_info{job="fp4serve", instance="b", device="cuda:0"}
        values: _x20 1x20
    alert_rule_test:
      - { alertname: Fp4serveNotReady, eval_time: 29m }
      - alertname: Fp4serveNotReady
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: critical, job: fp4serve, instance: a }
            exp_annotations:
              summary: a has been starting for half an hour.
              action: Check its log, and the model's volume or download.

  - name: three restarts, and one
    interval: 1m
    input_series:
      - series: process_start_time_seconds{job="fp4serve", instance="a"}
        values: 0x4 300x4 600x4 900x4
      - series: process_start_time_seconds{job="fp4serve", instance="b"}
        values: 0x4 300x14
    alert_rule_test:
      - { alertname: Fp4serveRestarting, eval_time: 14m }
      - alertname: Fp4serveRestarting
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: critical, job: fp4serve, instance: a }
            exp_annotations:
              summary: a has restarted 3 times in half an hour.
              action: Check its previous log for a CUDA error or a hang, and check its memory limit.

  - name: the server's faults, a caller's bad input, and one burst
    interval: 1m
    input_series:
      - series: fp4serve_requests_total{job="fp4serve", instance="a", status="OK"}
        values: 0+980x20
      - series: fp4serve_requests_total{job="fp4serve", instance="a", status="INTERNAL"}
        values: 0+10x20
      - series: fp4serve_requests_total{job="fp4serve", instance="a", status="UNAVAILABLE"}
        values: 0+10x20
      - series: fp4serve_requests_total{job="fp4serve", instance="b", status="INVALID_ARGUMENT"}
        values: 0+995x20
      - series: fp4serve_requests_total{job="fp4serve", instance="b", status="INTERNAL"}
        values: 0+5x20
      - series: fp4serve_requests_total{job="fp4serve", instance="burst", status="UNAVAILABLE"}
        values: 0x5 500x14
    alert_rule_test:
      - { alertname: Fp4serveErrors, eval_time: 5m }
      - alertname: Fp4serveErrors
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: critical, job: fp4serve, instance: a }
            exp_annotations:
              summary: a fails 2% of calls.
              action: Find the tracebacks in its log. If they name a kernel, try another --kernel.

  - name: 2% of layer calls are slow, 0.5% of GEMMs, and every upload
    interval: 1m
    input_series:
      - series: >-
          fp4serve_request_duration_seconds_bucket{
          job="fp4serve", instance="a", operation="moe", le="0.5"}
        values: 0+980x20
      - series: >-
          fp4serve_request_duration_seconds_bucket{
          job="fp4serve", instance="a", operation="moe", le="1.0"}
        values: 0+1000x20
      - series: >-
          fp4serve_request_duration_seconds_bucket{
          job="fp4serve", instance="a", operation="moe", le="+Inf"}
        values: 0+1000x20
      - series: >-
          fp4serve_request_duration_seconds_bucket{
          job="fp4serve", instance="b", operation="grouped_gemm", le="0.5"}
        values: 0+995x20
      - series: >-
          fp4serve_request_duration_seconds_bucket{
          job="fp4serve", instance="b", operation="grouped_gemm", le="1.0"}
        values: 0+1000x20
      - series: >-
          fp4serve_request_duration_seconds_bucket{
          job="fp4serve", instance="b", operation="grouped_gemm", le="+Inf"}
        values: 0+1000x20
      - series: >-
          fp4serve_request_duration_seconds_bucket{
          job="fp4serve", instance="b", operation="put_weights", le="1.0"}
        values: 0x20
      - series: >-
          fp4serve_request_duration_seconds_bucket{
          job="fp4serve", instance="b", operation="put_weights", le="+Inf"}
        values: 0+10x20
    alert_rule_test:
      - { alertname: Fp4serveSlow, eval_time: 10m }
      - alertname: Fp4serveSlow
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, job: fp4serve, instance: a, operation: moe }
            exp_annotations:
              summary: a has a p99 of over 0.5 s for moe.
              action: Add replicas if the queue stage grew, or check GPU clocks if the kernel stage did.

  - name: kernels run for 57 and for 51 seconds a minute
    interval: 1m
    input_series:
      - { series: 'fp4serve_kernel_seconds_total{job="fp4serve", instance="a"}', values: 0+57x25 }
      - { series: 'fp4serve_kernel_seconds_total{job="fp4serve", instance="b"}', values: 0+51x25 }
    alert_rule_test:
      - { alertname: Fp4serveSaturated, eval_time: 15m }
      - alertname: Fp4serveSaturated
        eval_time: 25m
        exp_alerts:
          - exp_labels: { severity: warning, job: fp4serve, instance: a }
            exp_annotations:
              summary: a is 95% busy with kernels.
              action: Add replicas or shards. If only one server is busy, check the expert imbalance.

  - name: of 50 refusals a minute, all of a's are for waiting, and 5 of b's
    interval: 1m
    input_series:
      - series: fp4serve_requests_total{job="fp4serve", instance="a", status="OK"}
        values: 0+950x20
      - series: fp4serve_requests_total{job="fp4serve", instance="a", status="RESOURCE_EXHAUSTED"}
        values: 0+50x20
      - series: fp4serve_admission_refusals_total{job="fp4serve", instance="a", resource="streams"}
        values: 0+50x20
      - series: fp4serve_admission_refusals_total{job="fp4serve", instance="a", resource="uploads"}
        values: 0x20
      - series: fp4serve_requests_total{job="fp4serve", instance="b", status="OK"}
        values: 0+950x20
      - series: fp4serve_requests_total{job="fp4serve", instance="b", status="RESOURCE_EXHAUSTED"}
        values: 0+50x20
      - series: fp4serve_admission_refusals_total{job="fp4serve", instance="b", resource="streams"}
        values: 0+5x20
    alert_rule_test:
      - { alertname: Fp4serveBusy, eval_time: 10m }
      - alertname: Fp4serveBusy
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, job: fp4serve, instance: a, resource: streams }
            exp_annotations:
              summary: a tells callers to wait for streams.
              action: Raise that limit if memory allows, or add replicas.
      - { alertname: Fp4serveOutOfRoom, eval_time: 10m }
      - alertname: Fp4serveOutOfRoom
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, job: fp4serve, instance: b }
            exp_annotations:
              summary: b cannot fit 4.5% of calls.
              action: Read its log, which names the limit or the resource that ran out.

  - name: a kernel is excluded until a restart
    interval: 1m
    input_series:
      - series: fp4serve_kernel_excluded{job="fp4serve", instance="a", kernel="sm100-64x128"}
        values: 1 1 0
      - series: fp4serve_kernel_excluded{job="fp4serve", instance="a", kernel="portable-8x32"}
        values: 0 0 0
    alert_rule_test:
      - alertname: Fp4serveKernelExcluded
        eval_time: 1m
        exp_alerts:
          - exp_labels: { severity: warning, job: fp4serve, instance: a, kernel: sm100-64x128 }
            exp_annotations:
              summary: a serves without sm100-64x128.
              action: Run `fp4serve doctor` on its GPU, and restart the server if the test passes. A `moe-` test means that layers are refused.
      - { alertname: Fp4serveKernelExcluded, eval_time: 2m }
