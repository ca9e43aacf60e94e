{{- $name := include "pinwarden.name" . -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "pinwarden.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels:
    {{- include "pinwarden.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch{{ if eq (include "pinwarden.access" .) "manage" }}, patch{{ end }}]
  {{- if eq (include "pinwarden.access" .) "manage" }}
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
  {{- end }}
  - apiGroups: [""]
    resources: [events]
    verbs: [create{{ if and (eq .Values.mode "manage") (not .Values.dryRun) }}, list{{ end }}]
  {{- if or (include "pinwarden.publishes" .) .Values.manage.keepAccess }}
  - apiGroups: [topology.node.k8s.io]
    resources: [noderesourcetopologies]
    verbs: [get, delete{{ if include "pinwarden.publishes" . }}, create, patch{{ end }}]
  {{- end }}
  {{- if include "pinwarden.constrained" . }}
  - apiGroups: [security.openshift.io]
    resources: [securitycontextconstraints]
    resourceNames: [{{ $name }}]
    verbs: [use]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "pinwarden.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ $name }}
subjects:
  - kind: ServiceAccount
    name: {{ $name }}
    namespace: {{ .Release.Namespace | quote }}
