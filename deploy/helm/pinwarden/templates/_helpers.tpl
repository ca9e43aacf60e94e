{{/* Always holds "pinwarden", by which the blindness alert finds the DaemonSet's pods. */}}
{{- define "pinwarden.name" -}}
{{- contains "pinwarden" .Release.Name | ternary .Release.Name (printf "%s-pinwarden" .Release.Name) -}}
{{- end }}

{{- define "pinwarden.selector" -}}
app.kubernetes.io/name: pinwarden
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "pinwarden.labels" -}}
{{ include "pinwarden.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{- define "pinwarden.image" -}}
{{- with .Values.image -}}
{{ .repository }}{{ if .digest }}@{{ .digest }}{{ else }}:{{ .tag | default $.Chart.AppVersion }}{{ end }}
{{- end -}}
{{- end }}

{{/* The mode that write access is granted for: a dry run gets no more than observe. */}}
{{- define "pinwarden.access" -}}
{{- if .Values.manage.keepAccess }}manage{{ else if .Values.dryRun }}observe{{ else }}{{ .Values.mode }}{{ end -}}
{{- end }}

{{/* Variables rather than arguments, so that `kubectl exec … pinwarden doctor` has the agent's settings. */}}
{{- define "pinwarden.settings" -}}
{{- with .Values -}}
MODE: {{ .mode }}
DRY_RUN: {{ .dryRun }}
LISTEN: {{ printf (contains ":" .listen.address | ternary "[%s]:%d" "%s:%d") .listen.address (int .listen.port) | quote }}
KUBELET_DIR: {{ clean .kubeletDir | quote }}
{{- with .kubeletConfig }}
KUBELET_CONFIG: {{ printf "/proc/1/root%s" . | quote }}
{{- end }}
EXEMPT: {{ join ";" .exempt | quote }}
NOISE_BUDGET: {{ .noiseBudget | quote }}
SETTLE: {{ .settle | quote }}
CLEAR_AFTER: {{ .clearAfter | quote }}
LOG_LEVEL: {{ .logLevel }}
{{- if eq .mode "manage" }}
{{- $options := list }}
{{- range $name, $value := .manage.policyOptions }}
{{- $options = append $options (printf "%s=%v" $name $value) }}
{{- end }}
RESERVED_CPUS: {{ .manage.reservedCpus | quote }}
POLICY_OPTIONS: {{ join "," $options | quote }}
TOPOLOGY_POLICY: {{ .manage.topologyPolicy | quote }}
TOPOLOGY_SCOPE: {{ .manage.topologyScope | quote }}
PREFER_QUIET: {{ .manage.preferQuiet }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes the root context and the section of values whose labels and annotations the object gets. */}}
{{- define "pinwarden.metadata" -}}
{{- $root := first . -}}
name: {{ include "pinwarden.name" $root }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- merge (include "pinwarden.labels" $root | fromYaml) ((last .).labels | default dict) | toYaml | nindent 2 }}
{{- with (last .).annotations }}
annotations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
