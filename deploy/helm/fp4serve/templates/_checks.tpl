{{/* These checks refuse conflicting values, which the schema could refuse but not explain. */}}
{{- define "fp4serve.checkValues" -}}
{{- $pods := mul .shards .replicas -}}
{{- if not .image.repository -}}
  {{- fail "set image.repository to where you pushed the image: it is not published" -}}
{{- end -}}
{{- if not (or .tokens.secret .tls.clientCaSecret .allowUnauthenticated) -}}
  {{- fail "anyone could call: set tokens.secret or tls.clientCaSecret, or allowUnauthenticated" -}}
{{- end -}}
{{- if and .tls.clientCaSecret (not .tls.secret) -}}
  {{- fail "tls.clientCaSecret needs tls.secret" -}}
{{- end -}}
{{- if and .tokens.weightsKey (not .tokens.secret) -}}
  {{- fail "tokens.weightsKey needs tokens.secret" -}}
{{- end -}}
{{- if and .tokens.weightsKey (gt $pods 1) -}}
  {{- fail "uploads need shards and replicas of 1: leave tokens.weightsKey empty" -}}
{{- end -}}
{{- if and .model.id .model.volume -}}
  {{- fail "set model.id or model.volume, not both" -}}
{{- end -}}
{{- if and .model.path (not .model.volume) -}}
  {{- fail "model.path needs model.volume" -}}
{{- end -}}
{{- if has ".." (splitList "/" .model.path) -}}
  {{- fail "model.path must stay inside model.volume" -}}
{{- end -}}
{{- if and .model.downloads (not .model.id) -}}
  {{- fail "model.downloads needs model.id" -}}
{{- end -}}
{{- if and (gt $pods 1) (not (or .model.id .model.volume)) -}}
  {{- fail "shards and replicas need model.volume or model.id" -}}
{{- end -}}
{{- range $amounts := .resources -}}
  {{- if hasKey $amounts $.gpuResource -}}
    {{- fail (printf "resources: a server uses one %s, so set shards for more" $.gpuResource) -}}
  {{- end -}}
{{- end -}}
{{- range .extraArgs -}}
  {{- if regexMatch "^--(listen|metrics|model|shards|shard-by|ordinal)(=|$)" . -}}
    {{- fail (printf "extraArgs: %s would override a flag that the chart sets" .) -}}
  {{- end -}}
{{- end -}}
{{- range $key := list "app.kubernetes.io/name" "app.kubernetes.io/instance" -}}
  {{- if hasKey ($.podLabels | default dict) $key -}}
    {{- fail (printf "podLabels: the chart selects its pods by %s" $key) -}}
  {{- end -}}
{{- end -}}
{{- end }}

{{/* A rolling update would put both splits behind one name, and calls would fail meanwhile. */}}
{{- define "fp4serve.checkUpgrade" -}}
{{- $live := lookup "apps/v1" "StatefulSet" .Release.Namespace (include "fp4serve.name" .) -}}
{{- $new := include "fp4serve.split" . -}}
{{- $old := dig "metadata" "annotations" "fp4serve/split" $new $live -}}
{{- if and (ne $old $new) (dig "status" "readyReplicas" 0 $live) -}}
  {{- $advice := "install a second release, or uninstall this one first" -}}
  {{- fail (printf "pods are serving %s, and cannot roll to %s: %s" $old $new $advice) -}}
{{- end -}}
{{- end }}
