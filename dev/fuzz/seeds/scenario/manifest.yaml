topology:
- {cpu: 0, core: 0, socket: 0, numa: 0, uncore: 0}
- {cpu: 1, core: 0, socket: 0, numa: 0, uncore: 0}
- {cpu: 2, core: 1, socket: 0, numa: 0, uncore: 0}
- {cpu: 3, core: 1, socket: 0, numa: 0, uncore: 0}
- {cpu: 4, core: 2, socket: 0, numa: 1, uncore: 1}
- {cpu: 5, core: 2, socket: 0, numa: 1, uncore: 1}
- {cpu: 6, core: 3, socket: 0, numa: 1, uncore: 1}
- {cpu: 7, core: 3, socket: 0, numa: 1, uncore: 1}
kubelet:
  kubeReserved: {cpu: "1"}
  cpuManagerPolicyOptions: {distribute-cpus-across-numa: "true"}
  topologyManagerPolicy: best-effort
  topologyManagerScope: pod
steps:
- admit:
    kind: Pod
    metadata: {name: m}
    spec:
      initContainers: [{name: i, resources: {limits: {cpu: 3, memory: 1Gi}}}]
      containers: [{name: c, resources: {limits: {cpu: 5, memory: 1Gi}}}]
- resize: {pod: m, containers: [{name: c, cpu: "6"}]}
