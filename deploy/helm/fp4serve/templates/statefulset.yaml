{{- include "fp4serve.checkValues" .Values -}}
{{- include "fp4serve.checkFlags" . -}}
{{- include "fp4serve.checkUpgrade" . -}}
{{- $values := .Values -}}
{{- $oneGpu := dict "limits" (dict $values.gpuResource 1) -}}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "fp4serve.identity" . | nindent 2 }}
  labels: {{- include "fp4serve.labels" . | nindent 4 }}
  annotations:
    fp4serve/split: {{ include "fp4serve.split" . | quote }}
    fp4serve/claims: {{ include "fp4serve.claims" $values | quote }}
spec:
  serviceName: {{ include "fp4serve.name" . | quote }}
  replicas: {{ mul $values.shards $values.replicas }}
  podManagementPolicy: Parallel
  minReadySeconds: {{ int $values.minReadySeconds }}
  selector:
    matchLabels: {{- include "fp4serve.selector" . | nindent 6 }}
  template:
    metadata:
      # The chart's version is left out, so that a new chart alone does not reload every shard.
      labels:
        {{- include "fp4serve.selector" . | nindent 8 }}
        {{- with $values.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      {{- with $values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      automountServiceAccountToken: false
      # A Service named fp4serve-... would set variables that begin as the server's own do.
      enableServiceLinks: false
      # The server exits within 9 s of SIGTERM.
      terminationGracePeriodSeconds: 15
      securityContext: {{- toYaml $values.podSecurityContext | nindent 8 }}
      {{- $placing := list "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" }}
      {{- $names := list "runtimeClassName" "priorityClassName" "serviceAccountName" }}
      {{- range $key := concat $placing $names (list "imagePullSecrets") }}
      {{- with get $values $key }}{{ dict $key . | toYaml | nindent 6 }}{{ end }}
      {{- end }}
      containers:
        - name: server
          {{- with $values.image }}
          image: {{ printf "%s:%s" .repository (.tag | default $.Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .pullPolicy }}
          {{- end }}
          args:
            {{- include "fp4serve.args" . | nindent 12 }}
            {{- range $values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: POD_INDEX
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['apps.kubernetes.io/pod-index']
            {{- with $values.extraEnv }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: metrics, containerPort: 8451}
          # The probes use HTTP, because the kubelet's gRPC probes cannot use TLS.
          startupProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: {{ div (add $values.startupSeconds 4) 5 }}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          # This is slower than the server's own watchdog, so that the watchdog logs what hung.
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 9
          resources: {{- merge $oneGpu ($values.resources | default dict) | toYaml | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts: {{- include "fp4serve.mounts" $values | nindent 12 }}
      volumes: {{- include "fp4serve.volumes" $values | nindent 8 }}
  {{- if eq (include "fp4serve.store" $values) "claims" }}
  volumeClaimTemplates:
    - {{- include "fp4serve.claimTemplate" $values.store | nindent 6 }}
  {{- end }}
