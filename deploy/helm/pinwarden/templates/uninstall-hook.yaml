{{- /*
After `helm uninstall` has deleted the agents, a DaemonSet runs `pinwarden release` on each node and a Job waits for it.
Their objects are the agent's own, rendered under another name with manage's access.
*/ -}}
{{- if include "pinwarden.needsRelease" . -}}
{{- $values := deepCopy .Values -}}
{{- $_ := set $values "mode" "observe" -}}
{{- $_ := set $values.manage "keepAccess" true -}}
{{- $release := dict "Name" (printf "%s-release" (.Release.Name | trunc 45 | trimSuffix "-")) "Namespace" .Release.Namespace -}}
{{- $root := dict "Values" $values "Release" $release "Chart" .Chart "Capabilities" .Capabilities -}}
{{- $name := include "pinwarden.name" $root -}}
{{- $hook := dict "helm.sh/hook" "post-delete" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" -}}

{{- range $file := list "rbac.yaml" "security-context-constraints.yaml" -}}
{{- range $text := include (print $.Template.BasePath "/" $file) $root | splitList "\n---\n" -}}
{{- with $object := fromYaml $text -}}
{{- $_ := set $object.metadata "annotations" $hook -}}
{{- if eq $object.kind "ClusterRole" -}}
{{- $nodes := dict "apiGroups" (list "") "resources" (list "nodes") "verbs" (list "list") -}}
{{- $set := dict "apiGroups" (list "apps") "resources" (list "daemonsets") "resourceNames" (list $name) "verbs" (list "get") -}}
{{- $_ := set $object "rules" (concat $object.rules (list $nodes $set)) -}}
{{- end }}
---
{{ toYaml $object }}
{{- end -}}
{{- end -}}
{{- end -}}

{{- $daemonset := include (print .Template.BasePath "/daemonset.yaml") $root | fromYaml -}}
{{- $_ := set $daemonset.metadata "annotations" (merge (dict "helm.sh/hook-weight" "1") $hook) -}}
{{- /* The quota that admits the agent's priority class has gone by now. */ -}}
{{- $pod := unset $daemonset.spec.template.spec "priorityClassName" -}}
{{- $agent := omit (first $pod.containers) "ports" "startupProbe" "livenessProbe" -}}
{{- $plain := pick $agent "image" "imagePullPolicy" "securityContext" "resources" "terminationMessagePolicy" -}}
{{- $_ := set $pod "initContainers" (list (merge (dict "name" "release" "args" (list "uninstall-hook" "release")) $agent)) -}}
{{- $_ := set $pod "containers" (list (merge (dict "name" "idle" "args" (list "uninstall-hook" "idle")) $plain)) }}
---
{{ toYaml $daemonset }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  annotations:
    {{- toYaml $hook | nindent 4 }}
    helm.sh/hook-weight: "2"
    helm.sh/hook-output-log-policy: hook-succeeded,hook-failed
spec:
  backoffLimit: 1
  template:
    spec:
      restartPolicy: Never
      {{- pick $pod "serviceAccountName" "imagePullSecrets" "nodeSelector" "affinity" "hostNetwork" | toYaml | nindent 6 }}
      # Not the agent's blanket toleration, which would admit this pod to an unreachable node.
      tolerations:
        - {key: node-role.kubernetes.io/control-plane, operator: Exists}
        {{- range .Values.tolerations }}
        {{- if .key }}
        - {{ toJson . }}
        {{- end }}
        {{- end }}
      containers:
        - name: wait
          args: [uninstall-hook, wait, {{ $name | quote }}, --timeout=4m]
          {{- toYaml $plain | nindent 10 }}
{{- end }}
