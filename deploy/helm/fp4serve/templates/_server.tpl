{{/* These are the names of the flags in extraArgs, separated by spaces. */}}
{{- define "fp4serve.extraFlags" -}}
{{- range .extraArgs }}{{ regexFind "^--[a-z-]+" . }} {{ end -}}
{{- end }}

{{/* This adds the flags that extraEnv sets through their variables. */}}
{{- define "fp4serve.givenFlags" -}}
{{- include "fp4serve.extraFlags" . }}
{{- range .extraEnv }}{{ .name | replace "FP4SERVE_" "--" | replace "_" "-" | lower }} {{ end -}}
{{- end }}

{{/* extraArgs follow these. */}}
{{- define "fp4serve.args" -}}
{{- $host := ternary "[::]" "0.0.0.0" .Values.ipv6 -}}
- serve
{{- if not (include "fp4serve.extraFlags" .Values | splitList " " | has "--device") }}
- --device=cuda
{{- end }}
- --listen={{ $host }}:50051
- --metrics={{ $host }}:8451
- --allow-public-metrics
{{- with include "fp4serve.model" . }}
- {{ printf "--model=%s" . | quote }}
{{- end }}
{{- with .Values }}
{{- with .model.revision }}
- {{ printf "--revision=%s" . | quote }}
{{- end }}
{{- if and (gt (int .shards) 1) (include "fp4serve.model" $) }}
- --shards={{ int .shards }}
- --shard-by={{ .shardBy }}
- --ordinal=$(POD_INDEX)
{{- end }}
{{- if ne (include "fp4serve.store" .) "own" }}
- --store=/var/lib/fp4serve/store
{{- end }}
{{- if .tls.secret }}
- --tls-cert=/etc/fp4serve/tls/tls.crt
- --tls-key=/etc/fp4serve/tls/tls.key
{{- end }}
{{- if .tls.clientCaSecret }}
- --tls-client-ca=/etc/fp4serve/client-ca/ca.crt
{{- end }}
{{- if .tokens.secret }}
- --compute-tokens=/etc/fp4serve/tokens/compute
{{- end }}
{{- if .tokens.weightsKey }}
- --weights-tokens=/etc/fp4serve/tokens/weights
{{- end }}
{{- if .allowUnauthenticated }}
- --allow-unauthenticated
{{- end }}
{{- if .allowPlaintext }}
- --allow-plaintext
{{- end }}
{{- end }}
{{- end }}

{{/* No Secret has a subPath, which would hide its renewals from the server. */}}
{{- define "fp4serve.mounts" -}}
- {name: tmp, mountPath: /tmp}
- {name: cache, mountPath: /var/cache/fp4serve}
{{- if eq (include "fp4serve.store" .) "claims" }}
- {name: store, mountPath: /var/lib/fp4serve}
{{- else if include "fp4serve.hidesImageVolume" . }}
- {name: no-store, mountPath: /var/lib/fp4serve, readOnly: true}
{{- end }}
{{- if .model.volume }}
- {name: model, mountPath: /model, readOnly: true}
{{- end }}
{{- if .model.downloads }}
- {name: downloads, mountPath: /var/cache/fp4serve/huggingface}
{{- end }}
{{- if .tls.secret }}
- {name: tls, mountPath: /etc/fp4serve/tls, readOnly: true}
{{- end }}
{{- if .tls.clientCaSecret }}
- {name: client-ca, mountPath: /etc/fp4serve/client-ca, readOnly: true}
{{- end }}
{{- if .tokens.secret }}
- {name: tokens, mountPath: /etc/fp4serve/tokens, readOnly: true}
{{- end }}
{{- with .extraVolumeMounts }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* Secrets list their items, so that a missing key stops the pod, and no other is mounted. */}}
{{- define "fp4serve.volumes" -}}
- {name: tmp, emptyDir: {}}
- {name: cache, emptyDir: {}}
{{- if include "fp4serve.hidesImageVolume" . }}
- {name: no-store, emptyDir: {}}
{{- end }}
{{- range $kind, $source := .model.volume }}
{{- /* The kubelet gives every file to fsGroup unless the source itself is read-only. */}}
{{- $canSaySo := has $kind (list "persistentVolumeClaim" "csi") }}
{{- $readOnly := ternary (dict "readOnly" true) dict $canSaySo }}
- name: model
  {{- dict $kind (merge $readOnly $source) | toYaml | nindent 2 }}
{{- end }}
{{- with .model.downloads }}
- name: downloads
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- with .tls.secret }}
- name: tls
  secret:
    secretName: {{ quote . }}
    items:
      - {key: tls.crt, path: tls.crt}
      - {key: tls.key, path: tls.key}
{{- end }}
{{- with .tls.clientCaSecret }}
- name: client-ca
  secret:
    secretName: {{ quote . }}
    items:
      - {key: ca.crt, path: ca.crt}
{{- end }}
{{- if .tokens.secret }}
- name: tokens
  secret:
    secretName: {{ quote .tokens.secret }}
    items:
      - {key: {{ quote .tokens.computeKey }}, path: compute}
      {{- with .tokens.weightsKey }}
      - {key: {{ quote . }}, path: weights}
      {{- end }}
{{- end }}
{{- with .extraVolumes }}
{{ toYaml . }}
{{- end }}
{{- end }}
