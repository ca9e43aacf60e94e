{{- if .Values.prometheusRule.enabled -}}
{{- $group := first (.Files.Get "files/alerts.json" | fromJson).groups -}}
{{- $rules := list -}}
{{- range $rule := $group.rules -}}
  {{- $changes := get $.Values.prometheusRule.alerts $rule.alert | default dict -}}
  {{- if dig "enabled" true $changes -}}
    {{- /* A path, such as an older release's value, would be a link to nowhere. */ -}}
    {{- if contains "://" $.Values.prometheusRule.runbookUrl -}}
      {{- $_ := set $rule.annotations "runbook_url" (printf "%s#%s" $.Values.prometheusRule.runbookUrl (lower $rule.alert)) -}}
    {{- end -}}
    {{- $rules = append $rules (mergeOverwrite $rule (omit $changes "enabled")) -}}
  {{- end -}}
{{- end -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "pinwarden.metadata" (list . .Values.prometheusRule) | nindent 2 }}
spec:
  groups:
    - name: {{ $group.name }}
      rules:
        {{- toYaml $rules | nindent 8 }}
{{- end }}
