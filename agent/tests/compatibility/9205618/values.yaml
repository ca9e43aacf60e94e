image:
  # The name that `cargo xtask dist` gives the image. Change it to where you push yours.
  repository: localhost/pinwarden
  # Empty means the chart's appVersion. A digest takes precedence.
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# observe changes nothing. repair needs kubelet's CPU policy `static`, and manage needs `none`.
mode: observe
# In repair and manage: say what would be written, with no write access to cgroups or pods.
dryRun: false

# false keeps only the capabilities that the agent uses.
privileged: true

# Kubelet's root directory on the nodes.
#   k3s       /var/lib/kubelet
#   k0s       /var/lib/k0s/kubelet
#   MicroK8s  /var/snap/microk8s/common/var/lib/kubelet
kubeletDir: /var/lib/kubelet
# Kubelet's configuration file on the nodes. Empty means that of the running kubelet.
kubeletConfig: ""
# The journal and manage's assignments. They outlive the pod and the release.
stateDir: /var/lib/pinwarden

# Pods that are neither judged nor repaired, each as NAMESPACE or NAMESPACE/label=value,label=value.
exempt: []
# The share of a promised CPU that noise may take before it is a violation, such as 0.5%.
noiseBudget: ""
# Spans such as 30s. Empty means the agent's default.
settle: ""
clearAfter: ""
logLevel: info

# For manage only. Empty means kubelet's own setting.
manage:
  reservedCpus: ""
  policyOptions: {}
  topologyPolicy: ""
  topologyScope: ""
  preferQuiet: false
  # Keeps manage's mounts and permissions in another mode, for as long as `pinwarden release` needs them.
  keepAccess: false

# Serves /metrics, /healthz and /readyz. Use "::" in an IPv6 cluster.
listen:
  address: 0.0.0.0
  port: 9757
hostNetwork: false

# Needs the Prometheus Operator. `labels` are those that your Prometheus selects by.
podMonitor:
  enabled: false
  labels: {}
  interval: 15s

# Needs the Prometheus Operator.
prometheusRule:
  enabled: false
  labels: {}
  # Where you publish docs/alerts.md. Each alert links to its own section.
  runbookUrl: docs/alerts.md
  # Changes by alert name, such as PinwardenBlind: {for: 10m, labels: {severity: critical}} or {enabled: false}.
  alerts: {}

# A ConfigMap for Grafana's dashboard sidecar.
dashboards:
  enabled: false
  labels:
    grafana_dashboard: "1"
  annotations: {}

# A ValidatingAdmissionPolicy that refuses to resize a pod while it has pinwarden.io/resize-gates.
resizeGates:
  enabled: false

# The CPU request must stay a fraction, or kubelet could give the agent exclusive CPUs.
resources:
  requests:
    cpu: 20m
    memory: 64Mi
  limits:
    memory: 256Mi

priorityClassName: system-node-critical
tolerations:
  - operator: Exists
nodeSelector:
  kubernetes.io/os: linux
affinity: {}
maxUnavailable: 10%
podLabels: {}
podAnnotations: {}
extraArgs: []
extraEnv: []
