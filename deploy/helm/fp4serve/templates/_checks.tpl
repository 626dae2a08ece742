{{/* These checks refuse conflicting values, which the schema could refuse but not explain. */}}
{{- define "fp4serve.checkValues" -}}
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
{{- if and .model.revision (not .model.id) -}}
  {{- fail "model.revision needs model.id" -}}
{{- end -}}
{{- range $amounts := .resources -}}
  {{- if hasKey $amounts $.gpuResource -}}
    {{- fail (printf "resources: a server uses one %s, so set shards for more" $.gpuResource) -}}
  {{- end -}}
{{- end -}}
{{- range $key := list "app.kubernetes.io/name" "app.kubernetes.io/instance" -}}
  {{- if hasKey ($.podLabels | default dict) $key -}}
    {{- fail (printf "podLabels: the chart selects its pods by %s" $key) -}}
  {{- end -}}
{{- end -}}
{{- end }}

{{/* The server would refuse these flags too, but only once a rollout had stopped a good pod. */}}
{{- define "fp4serve.checkFlags" -}}
{{- $ours := regexFindAll "--[a-z-]+" (regexReplaceAll "=.*" (include "fp4serve.args" .) "") -1 -}}
{{- $reserved := concat $ours (list "--model" "--revision" "--shards" "--shard-by" "--ordinal") -}}
{{- $seen := list -}}
{{- range include "fp4serve.extraFlags" .Values | splitList " " | compact -}}
  {{- if has . $reserved -}}
    {{- fail (printf "extraArgs: the chart sets %s from its values, so remove it" .) -}}
  {{- else if has . $seen -}}
    {{- fail (printf "extraArgs: %s is given more than once" .) -}}
  {{- end -}}
  {{- $seen = append $seen . -}}
{{- end -}}
{{- $all := include "fp4serve.givenFlags" .Values | splitList " " | concat $ours -}}
{{- $hasTokens := or (has "--compute-tokens" $all) (has "--weights-tokens" $all) -}}
{{- if and $hasTokens (not (or (has "--tls-cert" $all) (has "--allow-plaintext" $all))) -}}
  {{- $advice := "set tls.secret, or allowPlaintext if something else encrypts" -}}
  {{- fail (printf "tokens would cross the network as plain text: %s" $advice) -}}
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
{{- $wanted := include "fp4serve.claims" .Values -}}
{{- $held := dig "metadata" "annotations" "fp4serve/claims" "no claims" $live -}}
{{- if and $live (ne $held $wanted) -}}
  {{- $change := printf "a StatefulSet cannot go from %s to %s" $held $wanted -}}
  {{- $step := printf "kubectl -n %s delete statefulset %s" .Release.Namespace $live.metadata.name -}}
  {{- $advice := "which stops the pods but keeps any claims, and upgrade again" -}}
  {{- fail (printf "%s: set store.* to match, or run `%s`, %s" $change $step $advice) -}}
{{- end -}}
{{- end }}
