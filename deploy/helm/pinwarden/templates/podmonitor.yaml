{{- if .Values.podMonitor.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "pinwarden.metadata" (list . .Values.podMonitor) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "pinwarden.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ .Values.podMonitor.interval }}
      # Otherwise the agent's own namespace, pod and container would replace the workload's.
      honorLabels: true
      relabelings:
        - {action: replace, targetLabel: node, sourceLabels: [__meta_kubernetes_pod_node_name]}
        - {action: replace, targetLabel: job, replacement: pinwarden}
{{- end }}
