{{- $class := .Values.priorityClassName | default "" -}}
{{- if and .Values.priorityQuota (hasPrefix "system-" $class) (ne .Release.Namespace "kube-system") -}}
apiVersion: v1
kind: ResourceQuota
metadata:
  {{- include "pinwarden.metadata" (list . dict) | nindent 2 }}
spec:
  # It is there to permit the class, so the number is more than any cluster has nodes.
  hard:
    pods: 1M
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [{{ $class | quote }}]}
{{- end }}
