image:
  # The name that `cargo xtask dist` gives the image. Change it to where you push yours.
  repository: localhost/pinwarden
  # Empty means the chart's appVersion. A digest takes precedence.
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent
  # What your image was built for. Nodes of other architectures get no pod; [] means every node.
  architectures: [amd64]
imagePullSecrets: []

# observe changes nothing. repair needs kubelet's CPU policy `static`, and manage needs `none`.
mode: observe
# In repair and manage: say what would be written, with no write access to cgroups or pods.
dryRun: false
# In repair and manage: what to keep off the promised CPUs, of host, workqueues and irqs. The last two need `privileged`.
shield: []

# Keeps each node's NodeResourceTopology current, for the NUMA-aware scheduler. The cluster must have its definition.
publishTopology: false

# false keeps only the capabilities that the agent uses.
privileged: true
# With `privileged: false`, also grants CAP_SYS_ADMIN, so that a cpuset's writer is named on real-time nodes too, and
# whoever changes a thread's mask on Debian and Ubuntu.
sysAdmin: false
# How the writer of a cpuset is named.
#   auto      fexit where it cannot wait on a promised CPU; else fanotify; else the writer is not named
#   on        fexit always, which can hang beside a real-time task that never gives up its CPU
#   fanotify  fanotify always; implies sysAdmin
#   off       the writer is not named
writeProbe: auto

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

stalls:
  # For pods with no pinwarden.io/stall-threshold, and the least that a pod may ask for. Empty means 1ms and 10us.
  threshold: ""
  minThreshold: ""
  # Whether a pod with that annotation has its interrupts timed, which lengthens every CPU's.
  #   unanimous  only while every pod with exclusive CPUs on the node has it
  #   allow      always
  #   forbid     never, nor for `pinwarden stalls --trace`
  interruptTracing: unanimous

# For manage only. Empty means kubelet's own setting.
manage:
  reservedCpus: ""
  policyOptions: {}
  topologyPolicy: ""
  topologyScope: ""
  preferQuiet: false
  # Binds every new owner's memory to the NUMA nodes of its CPUs. A pod can ask with pinwarden.io/bind-memory: "true".
  bindMemory: false
  # A container that cannot be placed fails to be created (reject), or starts on the shared pool (unpinned).
  onNoRoom: reject
  # On a node whose kubelet has the policy static, the agent exits (refuse) or only observes (observe).
  ifStatic: refuse
  # A ValidatingAdmissionPolicy that refuses a size which an exclusive container can never have.
  admissionPolicy: true
  # The longest that a pod's pinwarden.io/shrink-notice may hold back a shrink. Empty means one minute.
  maxShrinkNotice: ""
  # Keeps manage's mounts and permissions in another mode, for as long as `pinwarden release` needs them.
  keepAccess: false

# Serves /metrics, /healthz and /readyz. "::" is every address, IPv4 or IPv6.
listen:
  address: "::"
  port: 9757
hostNetwork: false

# The read-only listener on the pod's loopback that `kubectl pinwarden` reaches by port-forward.
queries:
  # true, false, or auto, which is off with hostNetwork: there every local user can reach loopback.
  enabled: auto
  port: 9758
  # Who is bound to the Role NAME-reader, such as {kind: Group, name: on-call}. They see every pod on every node.
  subjects: []

# Needs the Prometheus Operator. `labels` are those that your Prometheus selects by.
podMonitor:
  enabled: false
  labels: {}
  interval: 15s

# Needs the Prometheus Operator.
prometheusRule:
  enabled: false
  labels: {}
  # The URL at which you publish docs/alerts.md. Each alert then links to its own section; with none, it has no link.
  runbookUrl: ""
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
# GKE admits a system-* priority class outside kube-system only with a ResourceQuota for it. It limits nothing else.
priorityQuota: true
# SecurityContextConstraints that admit the agent's pod on OpenShift: true, false, or auto where the cluster has them.
securityContextConstraints: auto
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
