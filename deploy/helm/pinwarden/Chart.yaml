apiVersion: v2
name: pinwarden
description: Proves that Kubernetes containers run on the exclusive CPUs they were promised
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
keywords: [cpu-manager, cpuset, ebpf, monitoring]
