# pinwarden simulate examples/resize.yaml
topology: # two NUMA nodes of two cores, with two threads each
  - {cpu: 0, core: 0, socket: 0, numa: 0, uncore: 0}
  - {cpu: 1, core: 0, socket: 0, numa: 0, uncore: 0}
  - {cpu: 2, core: 2, socket: 0, numa: 0, uncore: 0}
  - {cpu: 3, core: 2, socket: 0, numa: 0, uncore: 0}
  - {cpu: 4, core: 4, socket: 0, numa: 1, uncore: 1}
  - {cpu: 5, core: 4, socket: 0, numa: 1, uncore: 1}
  - {cpu: 6, core: 6, socket: 0, numa: 1, uncore: 1}
  - {cpu: 7, core: 6, socket: 0, numa: 1, uncore: 1}
rules: "1.36"
kubelet:
  reservedSystemCPUs: "0"
  cpuManagerPolicyOptions: {full-pcpus-only: "true"}
  topologyManagerPolicy: single-numa-node
assigned:
  - {pod: cache, container: app, cpus: "2-3"}
  - {pod: batch, container: app, cpus: "6-7"}
steps:
  - admit: {pod: du, priority: 100, containers: [{name: l1, cpu: "2"}]}
  # Its NUMA node is full. The answer names the pod in the way.
  - resize: {pod: du, containers: [{name: l1, cpu: "4"}]}
  - remove: {pod: batch}
  - resize: {pod: du, containers: [{name: l1, cpu: "4"}]}
  # It started with two CPUs, and can never have fewer.
  - resize: {pod: du, containers: [{name: l1, cpu: "1"}]}
