{{- /* The dashboard and alerts select these jobs. The instance is the pod's name, which is stable. */ -}}
{{- define "fp4serve.relabelings" -}}
- {action: replace, targetLabel: job, replacement: {{ . }}}
- action: replace
  targetLabel: instance
  sourceLabels: [__meta_kubernetes_namespace, __meta_kubernetes_pod_name]
  separator: /
{{- end -}}

{{- if .Values.serviceMonitor.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "fp4serve.identity" . | nindent 2 }}
  {{- $ours := include "fp4serve.labels" . | fromYaml }}
  labels: {{- merge $ours (.Values.serviceMonitor.labels | default dict) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "fp4serve.selector" . | nindent 6 }}
  endpoints:
    - port: metrics
      path: /metrics
      interval: {{ .Values.serviceMonitor.interval }}
      relabelings: {{- include "fp4serve.relabelings" "fp4serve" | nindent 8 }}
    - port: metrics
      path: /metrics/experts
      interval: 1m
      relabelings: {{- include "fp4serve.relabelings" "fp4serve-experts" | nindent 8 }}
{{- end }}
