# Sums use `without`, so that an alert keeps its target's labels, such as a namespace, for routing.
groups:
  - name: fp4serve
    rules:
      - alert: Fp4serveDown
        expr: up{job="fp4serve"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer."
          action: Read the end of its log, and run `fp4serve doctor` on its GPU.

      - alert: Fp4serveAbsent
        expr: absent(up{job="fp4serve"})
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: Prometheus knows of no server.
          action: Check that servers are running, and that their job is named fp4serve.

      # An unschedulable pod has no address, so it is not a target and never counts as down.
      - alert: Fp4serveFewerServers
        expr: |
          count(up{job="fp4serve"}) < max_over_time(count(up{job="fp4serve"})[1h:1m])
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Servers have gone in the last hour, leaving {{ $value }}.
          action: Unless you scaled down, look for pods that are waiting for a GPU.

      # A server answers scrapes while it loads its model, but exports only process_*.
      - alert: Fp4serveNotReady
        expr: up{job="fp4serve"} == 1 unless on (instance) fp4serve_server_info{job="fp4serve"}
        for: 30m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has been starting for half an hour."
          action: Check its log, and the model's volume or download.

      # A failed device ends the process, which may be back before it counts as down.
      - alert: Fp4serveRestarting
        expr: changes(process_start_time_seconds{job="fp4serve"}[30m]) >= 3
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has restarted {{ $value }} times in half an hour."
          action: Check its previous log for a CUDA error or a hang, and check its memory limit.

      # `for` equals the rate's window, so that the requests lost to one restart do not fire it.
      - alert: Fp4serveErrors
        expr: |
          sum without (operation, status) (
            rate(fp4serve_requests_total{job="fp4serve", status=~"INTERNAL|UNAVAILABLE"}[5m])
          )
          / sum without (operation, status) (rate(fp4serve_requests_total{job="fp4serve"}[5m]))
          > 0.01
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} fails {{ $value | humanizePercentage }} of calls."
          action: Find the tracebacks in its log. If they name a kernel, try another --kernel.

      - alert: Fp4serveSlow
        expr: |
          histogram_quantile(0.99, rate(
            fp4serve_request_duration_seconds_bucket{
              job="fp4serve", operation=~"moe|grouped_gemm"
            }[5m]
          )) > 0.5
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has a p99 of over 0.5 s for {{ $labels.operation }}."
          action: Add replicas if the queue stage grew, or check GPU clocks if the kernel stage did.

      - alert: Fp4serveSaturated
        expr: rate(fp4serve_kernel_seconds_total{job="fp4serve"}[5m]) > 0.9
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is {{ $value | humanizePercentage }} busy with kernels."
          action: Add replicas or shards. If only one server is busy, check the expert imbalance.

      - alert: Fp4serveBusy
        expr: |
          rate(fp4serve_admission_refusals_total{job="fp4serve"}[5m])
          / ignoring (resource) group_left ()
          sum without (operation, status) (rate(fp4serve_requests_total{job="fp4serve"}[5m]))
          > 0.01
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} tells callers to wait for {{ $labels.resource }}."
          action: Raise that limit if memory allows, or add replicas.

      # This counts RESOURCE_EXHAUSTED responses, except those that only asked for a retry.
      - alert: Fp4serveOutOfRoom
        expr: |
          (
            sum without (operation, status) (
              rate(fp4serve_requests_total{job="fp4serve", status="RESOURCE_EXHAUSTED"}[5m])
            )
            - sum without (resource) (
              rate(fp4serve_admission_refusals_total{job="fp4serve", resource!~"health_.*"}[5m])
            )
          )
          / sum without (operation, status) (rate(fp4serve_requests_total{job="fp4serve"}[5m]))
          > 0.01
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot fit {{ $value | humanizePercentage }} of calls."
          action: Read its log, which names the limit or the resource that ran out.

      - alert: Fp4serveKernelExcluded
        expr: fp4serve_kernel_excluded{job="fp4serve"} == 1
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} serves without {{ $labels.kernel }}."
          action: Run `fp4serve doctor` on its GPU, and restart the server if the test passes. A `moe-` test means that layers are refused.
