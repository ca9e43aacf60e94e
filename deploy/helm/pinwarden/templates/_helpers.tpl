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

{{/* Not empty if the agents write NodeResourceTopology objects. */}}
{{- define "pinwarden.publishes" -}}
{{- if and .Values.publishTopology (not .Values.dryRun) }}true{{ end -}}
{{- end }}

{{/* Not empty if this release has ever been set to change nodes in ways that outlast the agent. */}}
{{- define "pinwarden.needsRelease" -}}
{{- $installed := lookup "apps/v1" "DaemonSet" .Release.Namespace (include "pinwarden.name" .) | default dict -}}
{{- $earlier := dig "metadata" "annotations" "pinwarden.io/needs-release" "" $installed -}}
{{- $access := include "pinwarden.access" . -}}
{{- if or $earlier (eq $access "manage") (and (eq $access "repair") .Values.shield) (include "pinwarden.publishes" .) }}true{{ end -}}
{{- end }}

{{/* The port of the listener for queries, or nothing. An upgrade with --reuse-values has no `queries`. */}}
{{- define "pinwarden.queryPort" -}}
{{- $queries := .Values.queries | default dict -}}
{{- if kindIs "bool" $queries.enabled | ternary $queries.enabled (not .Values.hostNetwork) }}{{ $queries.port | default 9758 }}{{ end -}}
{{- end }}

{{/* Those of the least-privilege variant. */}}
{{- define "pinwarden.capabilities" -}}
[BPF, PERFMON, SYS_PTRACE, DAC_READ_SEARCH{{ if or .Values.sysAdmin (eq (toString .Values.writeProbe) "fanotify") }}, SYS_ADMIN{{ end }}{{ if ne (include "pinwarden.access" .) "observe" }}, SYS_NICE{{ end }}]
{{- end }}

{{/* Not empty if the release has SecurityContextConstraints. */}}
{{- define "pinwarden.constrained" -}}
{{- $wanted := .Values.securityContextConstraints -}}
{{- if kindIs "bool" $wanted | ternary $wanted (.Capabilities.APIVersions.Has "security.openshift.io/v1") }}true{{ end -}}
{{- end }}

{{/* The given affinity, narrowed to the image's architectures unless nodeSelector has chosen one. Node selector terms
are alternatives, so each of them gets the requirement. */}}
{{- define "pinwarden.affinity" -}}
{{- $affinity := deepCopy (.Values.affinity | default dict) -}}
{{- if and .Values.image.architectures (not (hasKey (.Values.nodeSelector | default dict) "kubernetes.io/arch")) -}}
  {{- $architecture := dict "key" "kubernetes.io/arch" "operator" "In" "values" .Values.image.architectures -}}
  {{- $nodes := $affinity.nodeAffinity | default dict -}}
  {{- $terms := ($nodes.requiredDuringSchedulingIgnoredDuringExecution).nodeSelectorTerms | default (list dict) -}}
  {{- range $term := $terms -}}
    {{- $_ := set $term "matchExpressions" (append ($term.matchExpressions | default list) $architecture) -}}
  {{- end -}}
  {{- $_ := set $nodes "requiredDuringSchedulingIgnoredDuringExecution" (dict "nodeSelectorTerms" $terms) -}}
  {{- $_ := set $affinity "nodeAffinity" $nodes -}}
{{- end -}}
{{- with $affinity }}{{ toYaml . }}{{ end -}}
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
PUBLISH_TOPOLOGY: {{ .publishTopology | default false }}
QUERY_PORT: {{ include "pinwarden.queryPort" $ | quote }}
{{- /* Nothing for the default, which leaves the setting to extraArgs and extraEnv. */}}
{{- if kindIs "bool" .writeProbe }}
WRITE_PROBE: {{ ternary "on" "off" .writeProbe | quote }}
{{- else if ne (.writeProbe | default "auto") "auto" }}
WRITE_PROBE: {{ .writeProbe | quote }}
{{- end }}
{{- with .stalls }}
STALL_THRESHOLD: {{ .threshold | default "" | quote }}
MIN_STALL_THRESHOLD: {{ .minThreshold | default "" | quote }}
{{- if ne (.interruptTracing | default "unanimous") "unanimous" }}
INTERRUPT_TRACING: {{ .interruptTracing }}
{{- end }}
{{- end }}
{{- if and .shield (ne .mode "observe") }}
{{- if and (not .privileged) (without .shield "host") }}
{{- fail "shield: every part but host needs privileged: true, to write /sys and /proc/irq" }}
{{- end }}
SHIELD: {{ join "," .shield | quote }}
{{- else if and .shield (not .manage.keepAccess) }}
{{- fail "shield: it changes the node, so it needs mode repair or manage" }}
{{- end }}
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
BIND_MEMORY: {{ .manage.bindMemory | default false }}
ON_NO_ROOM: {{ .manage.onNoRoom | default "" | quote }}
IF_STATIC: {{ .manage.ifStatic | default "" | quote }}
MAX_SHRINK_NOTICE: {{ .manage.maxShrinkNotice | default "" | quote }}
HOST_STATE_DIR: {{ clean .stateDir | quote }}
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
