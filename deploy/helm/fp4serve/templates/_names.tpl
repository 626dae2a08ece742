{{/*
A release's name may have dots, a leading digit or 53 characters. A Service refuses the first two,
and a StatefulSet whose name is over 52 characters gets no pods. The hash keeps altered names unique.
*/}}
{{- define "fp4serve.name" -}}
{{- $name := .Values.name | default .Release.Name -}}
{{- if regexMatch "^[a-z][a-z0-9-]{0,51}$" $name -}}
{{ $name }}
{{- else -}}
fp4serve-{{ $name | replace "." "-" | trunc 34 }}-{{ sha256sum $name | trunc 8 }}
{{- end -}}
{{- end }}

{{- define "fp4serve.selector" -}}
app.kubernetes.io/name: fp4serve
app.kubernetes.io/instance: {{ include "fp4serve.name" . | quote }}
{{- end }}

{{- define "fp4serve.labels" -}}
{{ include "fp4serve.selector" . }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end }}

{{- define "fp4serve.identity" -}}
name: {{ include "fp4serve.name" . | quote }}
namespace: {{ .Release.Namespace | quote }}
{{- end }}

{{/* This is the value of --model, or empty. */}}
{{- define "fp4serve.model" -}}
{{- with .Values.model -}}
{{ if .volume }}{{ printf "/model/%s" .path | clean }}{{ else }}{{ .id }}{{ end }}
{{- end -}}
{{- end }}

{{/* Servers behind one name must agree on this. */}}
{{- define "fp4serve.split" -}}
{{ include "fp4serve.model" . | default "no model" }}
{{- with .Values.model.revision }} at {{ . }}{{ end }}
{{- $shards := int .Values.shards }}
{{- if and (gt $shards 1) (include "fp4serve.model" .) }} in {{ $shards }} shards by {{ .Values.shardBy }}{{ end }}
{{- end }}
