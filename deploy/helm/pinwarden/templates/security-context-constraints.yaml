{{- if include "pinwarden.constrained" . -}}
apiVersion: security.openshift.io/v1
kind: SecurityContextConstraints
metadata:
  name: {{ include "pinwarden.name" . }}
  labels:
    {{- include "pinwarden.labels" . | nindent 4 }}
allowHostDirVolumePlugin: true
allowHostIPC: false
allowHostNetwork: {{ .Values.hostNetwork }}
allowHostPID: true
allowHostPorts: {{ .Values.hostNetwork }}
allowPrivilegeEscalation: {{ .Values.privileged }}
allowPrivilegedContainer: {{ .Values.privileged }}
{{- if not .Values.privileged }}
allowedCapabilities: {{ include "pinwarden.capabilities" . }}
requiredDropCapabilities: [ALL]
seccompProfiles: [runtime/default]
{{- end }}
readOnlyRootFilesystem: true
runAsUser: {type: RunAsAny}
seLinuxContext: {type: RunAsAny}
fsGroup: {type: RunAsAny}
supplementalGroups: {type: RunAsAny}
# All but the first are for the service account's token.
volumes: [hostPath, projected, configMap, downwardAPI, secret]
{{- end }}
