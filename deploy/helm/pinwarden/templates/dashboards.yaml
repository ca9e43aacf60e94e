{{- if .Values.dashboards.enabled -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "pinwarden.metadata" (list . .Values.dashboards) | nindent 2 }}
data:
  {{- range list "fleet" "node" "pod" }}
  pinwarden-{{ . }}.json: {{ $.Files.Get (printf "files/%s.json" .) | quote }}
  {{- end }}
{{- end }}
