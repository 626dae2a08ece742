{{/*
This says where uploads go: to "claims", to a store of the user's "own" (or to none, by their
choice), or nowhere, so that they are "refused". `helm upgrade --reuse-values` can leave out `store`.
*/}}
{{- define "fp4serve.store" -}}
{{- $given := include "fp4serve.givenFlags" . | splitList " " -}}
{{- $enabled := dig "enabled" "auto" (.store | default dict) | toString -}}
{{- $isForUploads := or .tokens.weightsKey (not (or .model.id .model.volume)) -}}
{{- if or (has "--store" $given) (has "--no-store" $given) -}}
  {{- if eq $enabled "true" -}}
    {{- fail "store.enabled cannot go with --store or --no-store in extraArgs or extraEnv" -}}
  {{- end -}}
  own
{{- else if or (eq $enabled "true") (and (eq $enabled "auto") $isForUploads) -}}
  claims
{{- else -}}
  refused
{{- end -}}
{{- end }}

{{/*
Where nothing is mounted, a runtime may give the image's VOLUME a folder that goes with the pod, and
uploads would be lost with it. This is not empty if a read-only mount must take its place.
*/}}
{{- define "fp4serve.hidesImageVolume" -}}
{{- $isMounted := eq (include "fp4serve.store" .) "claims" -}}
{{- range .extraVolumeMounts -}}
  {{- $isMounted = or $isMounted (hasPrefix "/var/lib/fp4serve/" (printf "%s/" .mountPath)) -}}
{{- end -}}
{{- if not $isMounted }}true{{ end -}}
{{- end }}

{{/* This describes the claims. Kubernetes does not let a StatefulSet change them. */}}
{{- define "fp4serve.claims" -}}
{{- if ne (include "fp4serve.store" .) "claims" -}}
no claims
{{- else if not (.store).size -}}
  {{- fail "store.size is missing: use --reset-then-reuse-values in place of --reuse-values" -}}
{{- else -}}
claims of {{ .store.size }}{{ with .store.storageClassName }} in class {{ . }}{{ end }}
{{- end -}}
{{- end }}

{{- define "fp4serve.claimTemplate" -}}
metadata:
  name: store
spec:
  accessModes: [ReadWriteOnce]
  {{- with .storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ quote .size }}
{{- end }}
