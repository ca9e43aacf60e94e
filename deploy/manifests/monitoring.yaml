# Rendered from the Helm chart by `cargo xtask generate`.
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: pinwarden
  namespace: "pinwarden"
  labels:
    app.kubernetes.io/instance: pinwarden
    app.kubernetes.io/name: pinwarden
    app.kubernetes.io/version: 0.2.0
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: pinwarden
      app.kubernetes.io/instance: "pinwarden"
  podMetricsEndpoints:
    - port: metrics
      interval: 15s
      # Otherwise the agent's own namespace, pod and container would replace the workload's.
      honorLabels: true
      relabelings:
        - {action: replace, targetLabel: node, sourceLabels: [__meta_kubernetes_pod_node_name]}
        - {action: replace, targetLabel: job, replacement: pinwarden}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: pinwarden
  namespace: "pinwarden"
  labels:
    app.kubernetes.io/instance: pinwarden
    app.kubernetes.io/name: pinwarden
    app.kubernetes.io/version: 0.2.0
spec:
  groups:
    - name: pinwarden
      rules:
        - alert: PinwardenPromiseBroken
          annotations:
            command: kubectl pinwarden explain {{ $labels.namespace }}/{{ $labels.pod }} --node
              {{ $labels.node }}
            description: '{{ $labels.namespace }}/{{ $labels.pod }}/{{ $labels.container }}
              has {{ $labels.kind }}. Run: kubectl pinwarden explain {{ $labels.namespace
              }}/{{ $labels.pod }} --node {{ $labels.node }}'
            summary: A container does not have the exclusive CPUs that it was promised.
          expr: |
            max by (cluster, node, namespace, pod, container, kind) (pinwarden_incident_active{kind!~"size_mismatch|thread_pins_lost"})
            unless on (cluster, node, namespace, pod, container) pinwarden_finding_active{kind="repair_contested"}
          for: 1m
          labels:
            severity: critical
        - alert: PinwardenRepairContested
          annotations:
            command: kubectl pinwarden explain {{ $labels.namespace }}/{{ $labels.pod }} --node
              {{ $labels.node }}
            description: 'Repair has stopped for {{ $labels.namespace }}/{{ $labels.pod }}/{{
              $labels.container }}. Run: kubectl pinwarden explain {{ $labels.namespace }}/{{
              $labels.pod }} --node {{ $labels.node }}'
            summary: Another writer keeps undoing pinwarden's repair of a cpuset.
          expr: |
            max by (cluster, node, namespace, pod, container) (pinwarden_finding_active{kind="repair_contested"})
          for: 1m
          labels:
            severity: critical
        - alert: PinwardenThreadPinsLost
          annotations:
            command: kubectl pinwarden explain {{ $labels.namespace }}/{{ $labels.pod }} --node
              {{ $labels.node }} --verbose
            description: 'Threads of {{ $labels.namespace }}/{{ $labels.pod }} have lost their
              pins. Run: kubectl pinwarden explain {{ $labels.namespace }}/{{ $labels.pod
              }} --node {{ $labels.node }} --verbose'
            summary: Threads that had pinned themselves were given other masks.
          expr: |
            max by (cluster, node, namespace, pod, container) (pinwarden_incident_active{kind="thread_pins_lost"})
          for: 1m
          labels:
            severity: critical
        - alert: PinwardenKernelWorkStarved
          annotations:
            command: kubectl pinwarden explain {{ $labels.namespace }}/{{ $labels.pod }} --node
              {{ $labels.node }}
            description: 'A thread of {{ $labels.namespace }}/{{ $labels.pod }} never yields
              its CPU. Run: kubectl pinwarden explain {{ $labels.namespace }}/{{ $labels.pod
              }} --node {{ $labels.node }}'
            summary: A poller keeps kernel work from running, which can hang runc and kubelet.
          expr: |
            max by (cluster, node, namespace, pod, container) (pinwarden_finding_active{kind="kernel_work_starved"})
          for: 2m
          labels:
            severity: warning
        - alert: PinwardenResizeOnlyClaimed
          annotations:
            command: kubectl pinwarden explain {{ $labels.namespace }}/{{ $labels.pod }} --node
              {{ $labels.node }}
            description: '{{ $labels.namespace }}/{{ $labels.pod }}/{{ $labels.container }}
              has a different number of CPUs than its status says. Run: kubectl pinwarden
              explain {{ $labels.namespace }}/{{ $labels.pod }} --node {{ $labels.node }}'
            summary: Kubelet granted a resize, and the container's exclusive CPUs did not
              change.
          expr: |
            max by (cluster, node, namespace, pod, container) (pinwarden_finding_active{kind="size_mismatch"})
          for: 1m
          labels:
            severity: critical
        - alert: PinwardenResizeStuck
          annotations:
            command: kubectl pinwarden explain {{ $labels.namespace }}/{{ $labels.pod }} --node
              {{ $labels.node }}
            description: '{{ $labels.namespace }}/{{ $labels.pod }} keeps its present CPUs.
              Run: kubectl pinwarden explain {{ $labels.namespace }}/{{ $labels.pod }} --node
              {{ $labels.node }}'
            summary: A resize of exclusive CPUs has not taken effect.
          expr: |
            max by (cluster, node, namespace, pod, container) (
              pinwarden_resize_state{state=~"waiting|infeasible|applying", stage!="gated"}
            )
            unless on (cluster, node, namespace, pod, container) pinwarden_finding_active{severity="violation"}
          for: 15m
          labels:
            severity: warning
        - alert: PinwardenNoRoom
          annotations:
            command: kubectl pinwarden explain {{ $labels.namespace }}/{{ $labels.pod }} --node
              {{ $labels.node }}
            description: '{{ $labels.namespace }}/{{ $labels.pod }} waits for CPUs. Run: kubectl
              pinwarden explain {{ $labels.namespace }}/{{ $labels.pod }} --node {{ $labels.node
              }}'
            summary: A pod cannot start, because its node has no exclusive CPUs for it.
          expr: |
            max by (cluster, node, namespace, pod) (pinwarden_finding_active{kind="no_room"})
          for: 5m
          labels:
            severity: warning
        - alert: PinwardenStalled
          annotations:
            command: kubectl pinwarden explain {{ $labels.namespace }}/{{ $labels.pod }} --node
              {{ $labels.node }} --since 1h
            description: '{{ $labels.namespace }}/{{ $labels.pod }} was stalled. Run: kubectl
              pinwarden explain {{ $labels.namespace }}/{{ $labels.pod }} --node {{ $labels.node
              }} --since 1h'
            summary: A container lost a promised CPU for longer than its own threshold.
          expr: |
            group by (cluster, node, namespace, pod, container) (
              increase(pinwarden_stalls_total[5m]) > 0 or pinwarden_stall_ongoing_seconds > 0
            )
            and on (cluster, node, namespace, pod, container) pinwarden_stall_threshold_seconds{set_by="pod"}
            unless on (cluster, node, namespace, pod, container)
              max_over_time(pinwarden_container_verdict{verdict=~"settling|broken|exempt"}[6m]) == 1
          for: 1m
          labels:
            severity: warning
        - alert: PinwardenBlind
          annotations:
            command: kubectl pinwarden doctor{{ with $labels.node }} --node {{ . }}{{ end
              }}
            description: 'The agent on {{ or $labels.node "every node" }} is absent or cannot
              see. Run: kubectl pinwarden doctor{{ with $labels.node }} --node {{ . }}{{ end
              }}'
            summary: Exclusive CPUs are not being verified.
          expr: |
            group by (cluster, node) (
              (
                pinwarden_blind == 1 unless on (cluster, node) (
                  pinwarden_finding_active{kind="checkpoint_invalid"}
                  unless on (cluster, node) pinwarden_blind_beyond_checkpoint == 1
                )
              )
              or up{job="pinwarden"} == 0
              or (
                kube_pod_info{created_by_kind="DaemonSet", created_by_name=~".*pinwarden.*"}
                unless on (cluster, node) up{job="pinwarden"}
              )
              or (absent(up{job="pinwarden"}) unless on () kube_pod_info{created_by_name=~".*pinwarden.*"})
            )
          for: 5m
          labels:
            severity: warning
        - alert: PinwardenCheckpointInvalid
          annotations:
            command: kubectl pinwarden status --node {{ $labels.node }}
            description: 'Do not restart kubelet on {{ $labels.node }} before you have read
              the runbook. Run: kubectl pinwarden status --node {{ $labels.node }}'
            summary: Kubelet would refuse its CPU manager checkpoint at its next start.
          expr: |
            max by (cluster, node) (pinwarden_finding_active{kind="checkpoint_invalid"})
          for: 2m
          labels:
            severity: warning
