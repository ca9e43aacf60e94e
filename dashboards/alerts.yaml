# Prometheus rules for pinwarden. They expect job="pinwarden", a `node` label and honor_labels, as the chart's
# PodMonitor gives. `cluster` is kept where there is one. After a change, run `cargo xtask generate`.
# The runbooks are in docs/alerts.md; the chart links to them once it is told where they are published.
groups:
  - name: pinwarden
    rules:
      # By incident, so a drift and the intrusions that it causes in other pods are one alert.
      - alert: PinwardenPromiseBroken
        expr: |
          max by (cluster, node, namespace, pod, container, kind) (pinwarden_incident_active{kind!~"size_mismatch|thread_pins_lost"})
          unless on (cluster, node, namespace, pod, container) pinwarden_finding_active{kind="repair_contested"}
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A container does not have the exclusive CPUs that it was promised.
          description: >-
            {{ $labels.namespace }}/{{ $labels.pod }}/{{ $labels.container }} has {{ $labels.kind }}.
            Run: kubectl pinwarden explain {{ $labels.namespace }}/{{ $labels.pod }} --node {{ $labels.node }}
          command: >-
            kubectl pinwarden explain {{ $labels.namespace }}/{{ $labels.pod }} --node {{ $labels.node }}

      - alert: PinwardenRepairContested
        expr: |
          max by (cluster, node, namespace, pod, container) (pinwarden_finding_active{kind="repair_contested"})
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Another writer keeps undoing pinwarden's repair of a cpuset.
          description: >-
            Repair has stopped for {{ $labels.namespace }}/{{ $labels.pod }}/{{ $labels.container }}.
            Run: kubectl pinwarden explain {{ $labels.namespace }}/{{ $labels.pod }} --node {{ $labels.node }}
          command: >-
            kubectl pinwarden explain {{ $labels.namespace }}/{{ $labels.pod }} --node {{ $labels.node }}

      # By incident too: where a drift took the pins, the drift's alert stands for both.
      - alert: PinwardenThreadPinsLost
        expr: |
          max by (cluster, node, namespace, pod, container) (pinwarden_incident_active{kind="thread_pins_lost"})
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Threads that had pinned themselves were given other masks.
          description: >-
            Threads of {{ $labels.namespace }}/{{ $labels.pod }} have lost their pins.
            Run: kubectl pinwarden explain {{ $labels.namespace }}/{{ $labels.pod }} --node {{ $labels.node }} --verbose
          command: >-
            kubectl pinwarden explain {{ $labels.namespace }}/{{ $labels.pod }} --node {{ $labels.node }} --verbose

      - alert: PinwardenKernelWorkStarved
        expr: |
          max by (cluster, node, namespace, pod, container) (pinwarden_finding_active{kind="kernel_work_starved"})
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A poller keeps kernel work from running, which can hang runc and kubelet.
          description: >-
            A thread of {{ $labels.namespace }}/{{ $labels.pod }} never yields its CPU.
            Run: kubectl pinwarden explain {{ $labels.namespace }}/{{ $labels.pod }} --node {{ $labels.node }}
          command: >-
            kubectl pinwarden explain {{ $labels.namespace }}/{{ $labels.pod }} --node {{ $labels.node }}

      - alert: PinwardenResizeOnlyClaimed
        expr: |
          max by (cluster, node, namespace, pod, container) (pinwarden_finding_active{kind="size_mismatch"})
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Kubelet granted a resize, and the container's exclusive CPUs did not change.
          description: >-
            {{ $labels.namespace }}/{{ $labels.pod }}/{{ $labels.container }} has a different number of CPUs than its status says.
            Run: kubectl pinwarden explain {{ $labels.namespace }}/{{ $labels.pod }} --node {{ $labels.node }}
          command: >-
            kubectl pinwarden explain {{ $labels.namespace }}/{{ $labels.pod }} --node {{ $labels.node }}

      # A gated resize waits on purpose, and one that a violation holds up has that violation's alert.
      - alert: PinwardenResizeStuck
        expr: |
          max by (cluster, node, namespace, pod, container) (
            pinwarden_resize_state{state=~"waiting|infeasible|applying", stage!="gated"}
          )
          unless on (cluster, node, namespace, pod, container) pinwarden_finding_active{severity="violation"}
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A resize of exclusive CPUs has not taken effect.
          description: >-
            {{ $labels.namespace }}/{{ $labels.pod }} keeps its present CPUs.
            Run: kubectl pinwarden explain {{ $labels.namespace }}/{{ $labels.pod }} --node {{ $labels.node }}
          command: >-
            kubectl pinwarden explain {{ $labels.namespace }}/{{ $labels.pod }} --node {{ $labels.node }}

      - alert: PinwardenNoRoom
        expr: |
          max by (cluster, node, namespace, pod) (pinwarden_finding_active{kind="no_room"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A pod cannot start, because its node has no exclusive CPUs for it.
          description: >-
            {{ $labels.namespace }}/{{ $labels.pod }} waits for CPUs.
            Run: kubectl pinwarden explain {{ $labels.namespace }}/{{ $labels.pod }} --node {{ $labels.node }}
          command: >-
            kubectl pinwarden explain {{ $labels.namespace }}/{{ $labels.pod }} --node {{ $labels.node }}

      # Only for pods that set a threshold. Stalls while CPUs change hands are expected, and a broken promise has its
      # own alert.
      - alert: PinwardenStalled
        expr: |
          group by (cluster, node, namespace, pod, container) (
            increase(pinwarden_stalls_total[5m]) > 0 or pinwarden_stall_ongoing_seconds > 0
          )
          and on (cluster, node, namespace, pod, container) pinwarden_stall_threshold_seconds{set_by="pod"}
          unless on (cluster, node, namespace, pod, container)
            max_over_time(pinwarden_container_verdict{verdict=~"settling|broken|exempt"}[6m]) == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: A container lost a promised CPU for longer than its own threshold.
          description: >-
            {{ $labels.namespace }}/{{ $labels.pod }} was stalled.
            Run: kubectl pinwarden explain {{ $labels.namespace }}/{{ $labels.pod }} --node {{ $labels.node }} --since 1h
          command: >-
            kubectl pinwarden explain {{ $labels.namespace }}/{{ $labels.pod }} --node {{ $labels.node }} --since 1h

      # One alert with one set of labels, so an agent that flaps between these states still fires. In order: it
      # says that it cannot see; it does not answer; its pod has no target (by kube-state-metrics, if installed);
      # there are no agents at all. A bad checkpoint has its own alert, which stands in for this one only if nothing
      # else blinds the agent. 
      - alert: PinwardenBlind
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
        labels: {severity: warning}
        annotations:
          summary: Exclusive CPUs are not being verified.
          description: >-
            The agent on {{ or $labels.node "every node" }} is absent or cannot see.
            Run: kubectl pinwarden doctor{{ with $labels.node }} --node {{ . }}{{ end }}
          command: >-
            kubectl pinwarden doctor{{ with $labels.node }} --node {{ . }}{{ end }}

      - alert: PinwardenCheckpointInvalid
        expr: |
          max by (cluster, node) (pinwarden_finding_active{kind="checkpoint_invalid"})
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Kubelet would refuse its CPU manager checkpoint at its next start.
          description: >-
            Do not restart kubelet on {{ $labels.node }} before you have read the runbook.
            Run: kubectl pinwarden status --node {{ $labels.node }}
          command: >-
            kubectl pinwarden status --node {{ $labels.node }}
