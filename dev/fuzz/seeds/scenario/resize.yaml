topology:
- {cpu: 0, core: 0, socket: 0, numa: 0, uncore: 0}
- {cpu: 1, core: 0, socket: 0, numa: 0, uncore: 0}
- {cpu: 2, core: 1, socket: 0, numa: 0, uncore: 0}
- {cpu: 3, core: 1, socket: 0, numa: 0, uncore: 0}
- {cpu: 4, core: 2, socket: 0, numa: 1, uncore: 1}
- {cpu: 5, core: 2, socket: 0, numa: 1, uncore: 1}
- {cpu: 6, core: 3, socket: 0, numa: 1, uncore: 1}
- {cpu: 7, core: 3, socket: 0, numa: 1, uncore: 1}
rules: "1.38"
kubelet:
  reservedSystemCPUs: "0"
  cpuManagerPolicyOptions: {full-pcpus-only: "true"}
  topologyManagerPolicy: restricted
allocatable: {cpu: "7"}
assigned:
- {pod: a, container: c, cpus: "4-7", baseline: "4-5"}
steps:
- admit: {pod: b, priority: 1, containers: [{name: c, cpu: "2"}]}
- resize: {pod: b, gates: [quota], containers: [{name: c, cpu: "4"}]}
- remove: {pod: a}
- ungate: {pod: b, gate: quota}
