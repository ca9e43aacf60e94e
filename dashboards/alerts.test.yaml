# For `promtool test rules`. Each case lists every alert that fires, so it also shows that the others do not.
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a drift that spreads to another pod is one alert, which ends with the incident
    interval: 1m
    input_series:
      - &up {series: 'up{job="pinwarden", node="n1", namespace="pinwarden", pod="agent", container="agent"}', values: 1x20}
      - series: 'pinwarden_incident_active{node="n1", namespace="ran", pod="du", container="l1", kind="cpuset_drift"}'
        values: 1x9 stale
      - series: 'pinwarden_finding_active{node="n1", namespace="ran", pod="du", container="l1", kind="cpuset_drift", severity="violation"}'
        values: 1x9 stale
      - series: 'pinwarden_finding_active{node="n1", namespace="ran", pod="victim", container="l1", kind="intrusion", severity="violation"}'
        values: 1x9 stale
    promql_expr_test:
      - expr: &firing sum without (alertstate) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples:
          - labels: '{alertname="PinwardenPromiseBroken", node="n1", namespace="ran", pod="du", container="l1", kind="cpuset_drift", severity="critical"}'
            value: 1
      - {eval_time: 11m, exp_samples: [], expr: *firing}

  - name: an incident seen in one scrape raises nothing
    interval: 1m
    input_series:
      - *up
      - series: 'pinwarden_incident_active{node="n1", namespace="ran", pod="du", container="l1", kind="escape"}'
        values: _ _ 1 stale
    promql_expr_test:
      - {eval_time: 2m, exp_samples: [], expr: *firing}
      - {eval_time: 3m, exp_samples: [], expr: *firing}

  - name: advisories raise nothing
    interval: 1m
    input_series:
      - *up
      - series: 'pinwarden_finding_active{node="n1", namespace="ran", pod="du", container="l1", kind="noise", severity="advisory"}'
        values: 1x20
      - series: 'pinwarden_finding_active{node="n1", namespace="ran", pod="du", container="l1", kind="throttled", severity="advisory"}'
        values: 1x20
      - series: 'pinwarden_blind{job="pinwarden", node="n1", namespace="pinwarden", pod="agent", container="agent"}'
        values: 0x20
    promql_expr_test:
      - {eval_time: 20m, exp_samples: [], expr: *firing}

  - name: a stall alerts only on a pod's own threshold, and not while its CPUs change hands
    interval: 1m
    input_series:
      - *up
      - series: 'pinwarden_stalls_total{node="n1", namespace="ran", pod="du", container="l1"}'
        values: 0 0 0 1x17
      - series: 'pinwarden_stall_threshold_seconds{node="n1", namespace="ran", pod="du", container="l1", set_by="pod"}'
        values: 0.001x20
      - series: 'pinwarden_stalls_total{node="n1", namespace="ran", pod="plain", container="l1"}'
        values: 0 0 0 1x17
      - series: 'pinwarden_stall_threshold_seconds{node="n1", namespace="ran", pod="plain", container="l1", set_by="node"}'
        values: 0.001x20
      - series: 'pinwarden_stalls_total{node="n1", namespace="ran", pod="new", container="l1"}'
        values: 0 0 0 1x17
      - series: 'pinwarden_stall_threshold_seconds{node="n1", namespace="ran", pod="new", container="l1", set_by="pod"}'
        values: 0.001x20
      - series: 'pinwarden_container_verdict{node="n1", namespace="ran", pod="new", container="l1", verdict="settling"}'
        values: 0 0 1 0x17
    promql_expr_test:
      - eval_time: 5m
        expr: *firing
        exp_samples:
          - labels: '{alertname="PinwardenStalled", node="n1", namespace="ran", pod="du", container="l1", severity="warning"}'
            value: 1
      - {eval_time: 9m, exp_samples: [], expr: *firing}

  - name: a contested repair stands in for its drift
    interval: 1m
    input_series:
      - *up
      - series: 'pinwarden_incident_active{node="n1", namespace="ran", pod="du", container="l1", kind="cpuset_drift"}'
        values: 1x20
      - series: 'pinwarden_finding_active{node="n1", namespace="ran", pod="du", container="l1", kind="repair_contested", severity="advisory"}'
        values: 1x20
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - labels: '{alertname="PinwardenRepairContested", node="n1", namespace="ran", pod="du", container="l1", severity="critical"}'
            value: 1

  - name: a contest that ends at once raises nothing
    interval: 1m
    input_series:
      - *up
      - series: 'pinwarden_finding_active{node="n1", namespace="ran", pod="du", container="l1", kind="repair_contested", severity="advisory"}'
        values: 1 stale
    promql_expr_test:
      - {eval_time: 0m, exp_samples: [], expr: *firing}
      - {eval_time: 1m, exp_samples: [], expr: *firing}

  - name: a resize that is only claimed is neither stuck nor a second broken promise
    interval: 1m
    input_series:
      - *up
      - series: 'pinwarden_incident_active{node="n1", namespace="ran", pod="du", container="l1", kind="size_mismatch"}'
        values: 1x20
      - series: 'pinwarden_finding_active{node="n1", namespace="ran", pod="du", container="l1", kind="size_mismatch", severity="violation"}'
        values: 1x20
      - series: 'pinwarden_resize_state{node="n1", namespace="ran", pod="du", container="l1", state="applying", stage="allocated"}'
        values: 1x20
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - labels: '{alertname="PinwardenResizeOnlyClaimed", node="n1", namespace="ran", pod="du", container="l1", severity="critical"}'
            value: 1

  - name: a resize that takes effect raises nothing
    interval: 1m
    input_series:
      - *up
      - series: 'pinwarden_resize_state{node="n1", namespace="ran", pod="du", container="l1", state="applying", stage="allocated"}'
        values: 1 stale
      - series: 'pinwarden_resize_state{node="n1", namespace="ran", pod="du", container="l1", state="done", stage="threads_moved"}'
        values: _ 1x19
    promql_expr_test:
      - {eval_time: 20m, exp_samples: [], expr: *firing}

  - name: a deferred resize is stuck after a while
    interval: 1m
    input_series:
      - *up
      - series: 'pinwarden_resize_state{node="n1", namespace="ran", pod="du", container="l1", state="waiting", stage="deferred"}'
        values: 1x20
    promql_expr_test:
      - {eval_time: 10m, exp_samples: [], expr: *firing}
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - labels: '{alertname="PinwardenResizeStuck", node="n1", namespace="ran", pod="du", container="l1", severity="warning"}'
            value: 1

  - name: a gated resize is not stuck
    interval: 1m
    input_series:
      - *up
      - series: 'pinwarden_resize_state{node="n1", namespace="ran", pod="du", container="l1", state="waiting", stage="gated"}'
        values: 1x20
    promql_expr_test:
      - {eval_time: 20m, exp_samples: [], expr: *firing}

  - name: an agent that flaps between blind and down is blind
    interval: 1m
    input_series:
      - series: 'up{job="pinwarden", node="n1", namespace="pinwarden", pod="agent", container="agent"}'
        values: 1 0 1 0 1 0 1
      - series: 'pinwarden_blind{job="pinwarden", node="n1", namespace="pinwarden", pod="agent", container="agent"}'
        values: 1 stale 1 stale 1 stale 1
    promql_expr_test:
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - labels: '{alertname="PinwardenBlind", node="n1", severity="warning"}'
            value: 1

  - name: an agent's restart raises nothing
    interval: 1m
    input_series:
      - series: 'up{job="pinwarden", node="n1", namespace="pinwarden", pod="agent", container="agent"}'
        values: 1 0 1x18
      - series: 'pinwarden_blind{job="pinwarden", node="n1", namespace="pinwarden", pod="agent", container="agent"}'
        values: 0 stale 1 0x17
    promql_expr_test:
      - {eval_time: 2m, exp_samples: [], expr: *firing}
      - {eval_time: 6m, exp_samples: [], expr: *firing}

  - name: an agent's pod that never starts is blind
    interval: 1m
    input_series:
      - *up
      - series: 'kube_pod_info{node="n2", created_by_kind="DaemonSet", created_by_name="pinwarden"}'
        values: 1x20
    promql_expr_test:
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - labels: '{alertname="PinwardenBlind", node="n2", severity="warning"}'
            value: 1

  - name: an agent's pod that is scraped raises nothing
    interval: 1m
    input_series:
      - *up
      - series: 'kube_pod_info{node="n1", created_by_kind="DaemonSet", created_by_name="pinwarden"}'
        values: 1x20
    promql_expr_test:
      - {eval_time: 6m, exp_samples: [], expr: *firing}

  - name: no agents at all is one alert
    interval: 1m
    input_series:
      - series: 'up{job="pinwarden", node="n1", namespace="pinwarden", pod="agent", container="agent"}'
        values: 1 stale
    promql_expr_test:
      - expr: *firing
        eval_time: 7m
        exp_samples:
          - labels: '{alertname="PinwardenBlind", severity="warning"}'
            value: 1

  - name: a bad checkpoint stands in for the blindness that it causes
    interval: 1m
    input_series:
      - *up
      - series: 'pinwarden_finding_active{node="n1", kind="checkpoint_invalid", severity="advisory"}'
        values: 1x20
      - series: 'pinwarden_blind{job="pinwarden", node="n1", namespace="pinwarden", pod="agent", container="agent"}'
        values: 1x20
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - labels: '{alertname="PinwardenCheckpointInvalid", node="n1", severity="warning"}'
            value: 1

  - name: a bad checkpoint does not hide blindness for another reason
    interval: 1m
    input_series:
      - *up
      - series: 'pinwarden_finding_active{node="n1", kind="checkpoint_invalid", severity="advisory"}'
        values: 1x20
      - series: 'pinwarden_blind{job="pinwarden", node="n1"}'
        values: 1x20
      - series: 'pinwarden_source_up{job="pinwarden", node="n1", source="checkpoint"}'
        values: 0x20
      - series: 'pinwarden_blind_beyond_checkpoint{job="pinwarden", node="n1"}'
        values: 1x20
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - labels: '{alertname="PinwardenCheckpointInvalid", node="n1", severity="warning"}'
            value: 1
          - labels: '{alertname="PinwardenBlind", node="n1", severity="warning"}'
            value: 1

  - name: a bad checkpoint that can be read explains no blindness
    interval: 1m
    input_series:
      - *up
      - series: 'pinwarden_finding_active{node="n1", kind="checkpoint_invalid", severity="advisory"}'
        values: 1x20
      - series: 'pinwarden_blind{job="pinwarden", node="n1"}'
        values: 1x20
      - series: 'pinwarden_blind_beyond_checkpoint{job="pinwarden", node="n1"}'
        values: 1x20
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - labels: '{alertname="PinwardenCheckpointInvalid", node="n1", severity="warning"}'
            value: 1
          - labels: '{alertname="PinwardenBlind", node="n1", severity="warning"}'
            value: 1

  - name: a bad checkpoint still stands in beside a source that is not needed, and beside another node
    interval: 1m
    input_series:
      - *up
      - series: 'pinwarden_finding_active{node="n1", kind="checkpoint_invalid", severity="advisory"}'
        values: 1x20
      - series: 'pinwarden_blind{job="pinwarden", node="n1"}'
        values: 1x20
      - series: 'pinwarden_source_up{job="pinwarden", node="n1", source="checkpoint"}'
        values: 0x20
      - series: 'pinwarden_source_up{job="pinwarden", node="n1", source="write_probes"}'
        values: 0x20
      - series: 'pinwarden_source_up{job="pinwarden", node="n1", source="cgroups"}'
        values: 1x20
      - series: 'pinwarden_blind_beyond_checkpoint{job="pinwarden", node="n1"}'
        values: 0x20
      - series: 'pinwarden_source_up{job="pinwarden", node="n2", source="checkpoint"}'
        values: 1x20
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - labels: '{alertname="PinwardenCheckpointInvalid", node="n1", severity="warning"}'
            value: 1

  - name: a checkpoint that kubelet soon rewrites raises nothing
    interval: 1m
    input_series:
      - *up
      - series: 'pinwarden_finding_active{node="n1", kind="checkpoint_invalid", severity="advisory"}'
        values: 1 1 stale
    promql_expr_test:
      - {eval_time: 1m, exp_samples: [], expr: *firing}
      - {eval_time: 3m, exp_samples: [], expr: *firing}

  - name: lost pins have their own alert, and no second one
    interval: 1m
    input_series:
      - *up
      - series: 'pinwarden_incident_active{node="n1", namespace="ran", pod="du", container="l1", kind="thread_pins_lost"}'
        values: 1x20
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - labels: '{alertname="PinwardenThreadPinsLost", node="n1", namespace="ran", pod="du", container="l1", severity="critical"}'
            value: 1

  - name: kernel work must stay starved for minutes
    interval: 1m
    input_series:
      - *up
      - series: 'pinwarden_finding_active{node="n1", namespace="ran", pod="du", container="l1", kind="kernel_work_starved"}'
        values: 1 1 stale 1x10
    promql_expr_test:
      - {eval_time: 3m, exp_samples: [], expr: *firing}
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - labels: '{alertname="PinwardenKernelWorkStarved", node="n1", namespace="ran", pod="du", container="l1", severity="warning"}'
            value: 1

  - name: a pod with no room is one alert, once it has waited for minutes
    interval: 1m
    input_series:
      - *up
      - series: 'pinwarden_finding_active{node="n1", namespace="ran", pod="du", container="l1", kind="no_room"}'
        values: 1x10
      - series: 'pinwarden_finding_active{node="n1", namespace="ran", pod="du", container="l2", kind="no_room"}'
        values: 1x10
    promql_expr_test:
      - {eval_time: 3m, exp_samples: [], expr: *firing}
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - labels: '{alertname="PinwardenNoRoom", node="n1", namespace="ran", pod="du", severity="warning"}'
            value: 1
