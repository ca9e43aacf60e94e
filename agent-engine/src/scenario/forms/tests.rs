//! Each form as its installer's users write it, and as their editors save it.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use crate::alloc::tests::brief;
use crate::scenario::{File, Scenario, Simulation, read_pod};

type Files<'a> = &'a [(&'a str, &'a str)];

const PODS: &str = "{kind: List, items: [
  {kind: Pod, metadata: {name: even}, spec: {containers: [{name: c, resources: {limits: {cpu: 2, memory: 1Gi}}}]}},
  {kind: Pod, metadata: {name: odd}, spec: {containers: [{name: c, resources: {limits: {cpu: 1, memory: 1Gi}}}]}}]}";
/// With the first two cores reserved, and whole cores only.
const WHOLE_CORES: &str = "applied c=2,10; rejected smt_alignment";
const FLAGS: &str =
    "--cpu-manager-policy=static --reserved-cpus=0-1,8-9 --cpu-manager-policy-options=full-pcpus-only=true";
const FIELDS: &str = r#"{"cpuManagerPolicy": "static", "reservedSystemCPUs": "0-1,8-9", "cpuManagerPolicyOptions": {"full-pcpus-only": "true"}}"#;

/// `lscpu -p` of 8 cores with CPUs N and N+8, on `nodes` NUMA nodes.
fn machine(nodes: u32) -> String {
    let row = |cpu: u32| format!("{cpu},{},0,{}\n", cpu % 8, cpu % 8 * nodes / 8);
    format!("# CPU,Core,Socket,Node\n{}", (0..16).map(row).collect::<String>())
}

/// Each step in brief, with why it is not exact; or the error.
fn run(files: Files) -> String {
    let files: Vec<_> = files.iter().map(|(name, text)| File::new((*name).into(), (*text).into())).collect();
    let steps = Scenario::from_files(&files).and_then(|scenario| {
        let topology = scenario.topology().cloned().unwrap_or_default();
        Simulation::new(scenario, &topology, [].into())?.collect::<Result<Vec<_>, _>>()
    });
    let line = |step: &crate::alloc::Step| {
        brief(step) + &step.inexact_reason.as_ref().map(|why| format!(" (not exact: {why})")).unwrap_or_default()
    };
    steps.map_or_else(|error| format!("error: {error}"), |steps| steps.iter().map(line).collect::<Vec<_>>().join("; "))
}

fn answer(settings: Files) -> String {
    run(&[&[("lscpu.txt", &*machine(1)), ("pods.yaml", PODS)], settings].concat())
}

fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}

fn profile(annotations: &str, spec: &str) -> String {
    format!("{{kind: PerformanceProfile, metadata: {{name: p, annotations: {{{annotations}}}}}, spec: {{{spec}}}}}")
}

fn machine_config(path: &str, contents: &Value) -> String {
    json!({"kind": "MachineConfig", "spec": {"config": {"storage": {"files": [{"path": path, "contents": contents}]}}}})
        .to_string()
}

/// One document for each way to say the same.
fn known_forms() -> Vec<String> {
    let (flags, config) =
        (FLAGS.split(' ').collect::<Vec<_>>(), FIELDS.replacen('{', r#"{"kind": "KubeletConfiguration", "#, 1));
    let pairs = || flags.iter().map(|flag| flag[2..].split_once('=').unwrap());
    let (bare, map) = (json!(flags.iter().map(|flag| &flag[2..]).collect::<Vec<_>>()), pairs().collect::<Value>());
    let named: Value = pairs().map(|(name, value)| json!({"name": name, "value": value})).collect();
    let toml = "[settings.kubernetes]\n'cpu-manager-policy' = 'static'\nreserved-cpus = '0-1,8-9'\ncpu-manager-policy-options = ['full-pcpus-only']\n";
    let bottlerocket = json!({"cpu-manager-policy": "static", "reserved-cpus": "0-1,8-9", "cpu-manager-policy-options": ["full-pcpus-only"]});
    let cleared = r#""kubeReservedCgroup": "", "systemReservedCgroup": """#;
    let fields = FIELDS.replacen('{', &format!("{{{cleared}, "), 1);
    let node_config =
        format!("apiVersion: node.eks.aws/v1alpha1\nkind: NodeConfig\nspec: {{kubelet: {{config: {fields}}}}}\n");
    let mime = format!(
        "MIME-Version: 1.0\nContent-Type: multipart/mixed; boundary=\"B\"\n\n--B\nContent-Type: text/x-shellscript\n\n#!/bin/sh\necho hello\n\n\
         --B\nContent-Type: application/node.eks.aws\n\n---\n{node_config}\n--B--\n"
    );
    let script = format!(
        "#!/bin/bash\n# --reserved-cpus=5\n/etc/eks/bootstrap.sh c \\\n  --kubelet-extra-args '--node-labels=cpu-manager-policy=x {FLAGS}'\n"
    );
    let unit = format!(
        "[Service]\nEnvironment=\"KUBELET_EXTRA_ARGS={FLAGS}\" A=b\nExecStart=\nExecStart=/usr/bin/kubelet $KUBELET_EXTRA_ARGS\n"
    );
    let mut packed = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
    std::io::Write::write_all(&mut packed, config.as_bytes()).unwrap();
    let url = format!("data:;base64,{}", STANDARD.encode(packed.finish().unwrap()));
    vec![
        FIELDS.into(),
        format!(r#"{{"kubeletconfig": {FIELDS}}}"#),
        format!("kubelet: {{kubeletconfig: {FIELDS}}}"),
        format!("{{kind: ConfigMap, data: {{kubelet: {}, note: other}}}}", quoted(&config)),
        format!("{{kind: KubeletConfig, spec: {{kubeletConfig: {FIELDS}}}}}"),
        format!("{{kind: KubeletConfig, config: {FIELDS}}}"),
        machine_config("/etc/kubernetes/kubelet.conf", &json!({"source": url, "compression": "gzip"})),
        format!(
            "{{kind: MachineConfig, spec: {{config: {{systemd: {{units: [{{name: kubelet.service, dropins: [{{name: 9.conf, contents: {}}}]}}]}}}}}}}}",
            quoted(&unit)
        ),
        format!("{{kind: JoinConfiguration, nodeRegistration: {{kubeletExtraArgs: {map}}}}}"),
        format!("{{kind: InitConfiguration, nodeRegistration: {{kubeletExtraArgs: {named}}}}}"),
        format!("{{kind: NodeConfig, spec: {{kubelet: {{config: {{{cleared}}}, flags: {}}}}}}}", json!(flags)),
        format!("{{kind: EC2NodeClass, spec: {{userData: {}}}}}", quoted(&mime)),
        format!("{{kind: EC2NodeClass, spec: {{userData: {}}}}}", quoted(toml)),
        format!("{{kind: EC2NodeClass, spec: {{userData: {}}}}}", quoted(&script)),
        format!("{{kind: ClusterConfig, nodeGroups: [{{name: web}}, {{name: du, kubeletExtraConfig: {FIELDS}}}]}}"),
        format!(
            "{{kind: ClusterConfig, managedNodeGroups: [{{bottlerocket: {{settings: {{kubernetes: {bottlerocket}}}}}}}]}}"
        ),
        format!("settings: {{kubernetes: {bottlerocket}}}"),
        format!("token: t\nkubelet-arg: {bare}"),
        format!("kubelet-arg+: {}", json!(flags)),
        format!(
            "{{kind: Cluster, spec: {{rkeConfig: {{machineSelectorConfig: [{{config: {{kubelet-arg: {bare}}}}}]}}}}}}"
        ),
        format!("services: {{kubelet: {{extra_args: {map}}}}}"),
        format!("machine: {{kubelet: {{extraConfig: {FIELDS}}}}}"),
        format!("machine: {{kubelet: {{extraArgs: {map}}}}}"),
        format!(
            "os: {{write_files: [{{path: /etc/rancher/rke2/config.yaml.d/99-a.yaml, content: {}}}]}}",
            quoted(&format!("kubelet-arg+: {bare}"))
        ),
        format!("applications: {{worker: {{options: {{kubelet-extra-args: {}}}}}}}", quoted(&FLAGS.replace("--", ""))),
        format!("worker: {{kubelet-extra-config: {}}}", quoted(FIELDS)),
        format!("# kubelet\nKUBELET_EXTRA_ARGS=\"{FLAGS}\"\n"),
        format!("KUBELET_EXTRA_ARGS={FLAGS}\nKUBE_PROXY_ARGS=--feature-gates=CPUManagerPolicyAlphaOptions=x\n"),
        format!(
            "[Unit]\nDescription=kubelet\n[Service]\nExecStart=/usr/bin/kubelet \\\n {}\n",
            FLAGS.replace("policy=", "policy ")
        ),
        format!(
            "[Service]\nExecStart=/usr/local/bin/k3s server '--kubelet-arg' '{}'\n",
            FLAGS.replace(" --", "' --kubelet-arg='")
        ),
        format!("root 812 1 0 10:00 ? 00:01:02 /usr/bin/kubelet {FLAGS}"),
        FLAGS.replace(' ', "\n"),
        config,
        node_config,
        toml.into(),
        mime,
        script,
        unit,
    ]
}

#[test]
fn every_known_form_gives_the_same_answer_however_it_is_saved() {
    for form in known_forms() {
        // As JSON, with its keys sorted.
        let as_json = super::text::parse_yaml(&form).ok().filter(|_| !super::is_not_yaml(&form));
        let as_json = as_json.map(|documents| format!("{:#}", documents[0]));
        for text in [form.clone(), form.replace('\n', "\r\n")].into_iter().chain(as_json) {
            assert_eq!(answer(&[("settings", &text)]), WHOLE_CORES, "{text}");
        }
    }
}

#[test]
fn any_other_form_is_refused_with_the_command_that_fetches_the_truth() {
    let edit = "#!/bin/sh\njq '.cpuManagerPolicy=\"static\"' a > b\n";
    for text in [
        format!("{{kind: Cluster, spec: {{kubelet: {FIELDS}}}}}"),
        format!("{{kind: Cluster, kubeadmConfigPatches: [{}]}}", quoted(FIELDS)),
        format!("{{kind: AKSNodeClass, spec: {{kubelet: {FIELDS}}}}}"),
        "kubeletConfig: {cpuManagerPolicy: static}".into(),
        "kubeletConfig: {topologyManager: {policy: restricted}}".into(),
        "kubelet_cpu_manager_policy: static\nkube_reserved: true".into(),
        "[{op: add, path: /machine/kubelet/extraArgs/cpu-manager-policy, value: static}]".into(),
        "resource \"pool\" \"a\" {\n  kubelet_config {\n    cpu_manager_policy = \"static\"\n  }\n}\n".into(),
        "SYSTEM_RESERVED_CPU=500m\n".into(),
        "KUBELET_EXTRA_ARGS=--reserved-system-cpus=0\n".into(),
        format!("LaunchTemplateData: {{UserData: {}}}", STANDARD.encode(edit)),
        format!(
            "{{kind: ClusterConfig, nodeGroups: [{{kubeletExtraConfig: {FIELDS}, preBootstrapCommands: [{}]}}]}}",
            quoted(edit)
        ),
        format!("{{kind: EC2NodeClass, spec: {{kubelet: {{kubeReserved: {{cpu: 1}}}}, userData: {}}}}}", quoted(edit)),
        edit.into(),
    ] {
        let error = answer(&[("other", &text)]);
        assert!(
            error.starts_with("error: other: ")
                && error.contains("form that is not known")
                && error.contains("/configz"),
            "{text}: {error}"
        );
    }
}

#[test]
fn what_sets_nothing_of_ours_changes_nothing() {
    let log_level = json!({"source": "data:,%5BService%5D%0AEnvironment=KUBELET_LOG_LEVEL=4"});
    for text in [
        &machine_config("/etc/systemd/system/kubelet.service.d/20-log.conf", &log_level),
        "{kind: KubeletConfig, spec: {kubeletConfig: {maxPods: 500, systemReserved: {memory: 4Gi}}}}",
        "{kind: NodePool, spec: {template: {metadata: {labels: {cpu-manager-policy: static}}}}}",
        "{kind: PrometheusRule, spec: {expr: 'rate(kubelet_topology_manager_admission_errors_total[5m]) > 0'}}",
        "KUBELET_KUBEADM_ARGS=\"--node-ip=10.0.0.1 --enforce-node-allocatable=pods,kube-reserved\"",
        "version = 2\n[plugins.cri]\nsandbox_image = 'pause:3'",
        "[crio.runtime]\ninfra_ctr_cpuset = '0'",
        "replicaCount: 2\nimage: {tag: v1}",
    ] {
        assert_eq!(answer(&[("kubelet.json", FIELDS), ("other", text)]), WHOLE_CORES, "{text}");
    }
}

#[test]
fn files_merge_as_on_the_node_in_any_order() {
    let file = "{kind: KubeletConfiguration, kubeReserved: {cpu: 100m}, cpuManagerPolicy: none}";
    let four = "{kind: KubeletConfiguration, kubeReserved: {cpu: 4}, cpuManagerPolicy: static}";
    let two = "{kind: KubeletConfiguration, kubeReserved: {cpu: 2}}";
    let unit = "[Service]\nEnvironment='KUBELET_EXTRA_ARGS=--cpu-manager-policy=static --reserved-cpus=0-5'";
    let k3s = "kubelet-arg: [cpu-manager-policy=none, reserved-cpus=0]";
    let cases: [(Files, &str); 9] = [
        (
            &[
                ("k.service", "[Service]\nExecStart=kubelet $USED"),
                ("k.env", "USED=--cpu-manager-policy=static --reserved-cpus=0\nKUBELET_OTHER=--reserved-cpus=1"),
            ],
            "applied c=1,9",
        ),
        (&[("kubelet.conf.d/a.yaml", four)], "does not end in .conf"),
        (&[("config.yaml", file), ("d/10-a.conf", four), ("d/20-b.conf", two)], "applied c=1,9"),
        (&[("config.yaml", four), ("default", "KUBELET_EXTRA_ARGS=--kube-reserved=cpu=6")], "applied c=3,11"),
        (
            &[("10-a.conf", unit), ("default", "KUBELET_EXTRA_ARGS=--cpu-manager-policy=static --kube-reserved=cpu=1")],
            "applied c=1,9",
        ),
        (
            &[("config.yaml", k3s), ("config.yaml.d/a.yaml", "kubelet-arg+: [cpu-manager-policy=static]")],
            "applied c=1,9",
        ),
        (
            &[
                ("config.yaml", &format!("kubelet-arg: {}", quoted(FLAGS))),
                ("99-pods.yaml", "kubelet-arg: [max-pods=9]"),
            ],
            "applied; applied",
        ),
        (&[("a.yaml", four), ("b.yaml", two)], "given differently"),
        (&[("a.yaml", k3s), ("b.yaml", "kubelet-arg: [cpu-manager-policy=static]")], "given differently"),
    ];
    for (files, expected) in cases {
        for files in [files.to_vec(), files.iter().rev().copied().collect()] {
            assert!(answer(&files).contains(expected), "{files:?}: {}", answer(&files));
        }
    }
}

#[test]
fn each_installer_adds_its_own() {
    let one_more = "{cpuManagerPolicy: static, systemReserved: {cpu: 2}}";
    let snippet = r#"kubeletconfig.experimental: '{"cpuManagerPolicyOptions": {"full-pcpus-only": "true"}}'"#;
    for (text, expected) in [
        (format!("{{kind: NodeConfig, spec: {{kubelet: {{config: {one_more}}}}}}}"), "applied c=2,10; applied c=9"),
        (format!("machine: {{kubelet: {{extraConfig: {one_more}}}}}"), "applied c=1,9; applied c=2"),
        ("machine: {kubelet: {extraConfig: {cpuManagerPolicy: static}}}".into(), "applied c=1,9; applied c=8"),
        ("[settings.kubernetes]\ncpu-manager-policy = 'static'".into(), "applied c=1,9; applied c=8"),
        (
            "{kind: KubeletConfig, spec: {kubeletConfig: {cpuManagerPolicy: static}}}".into(),
            "applied c=1,9; applied c=8",
        ),
        (profile(snippet, "cpu: {reserved: '0,8', ovsDpdk: '1,9', isolated: 2-7}"), WHOLE_CORES),
        (profile(snippet, "cpu: {reserved: '0,8', shared: '1,9'}, workloadHints: {mixedCpus: true}"), WHOLE_CORES),
        (profile(snippet, "cpu: {reserved: '0,8', offlined: '1,9'}"), WHOLE_CORES),
        (profile("", "cpu: {reserved: 0}, additionalKernelArgs: [nosmt]"), "applied c=1-2; applied c=3"),
        (profile("performance.openshift.io/dra-resource-management: 'true'", "cpu: {reserved: 0}"), "applied; applied"),
        ("{kind: KubeletConfiguration, reservedSystemCPUs: '0'}".into(), "applied; applied"),
        ("kubelet: {reservedSystemCPUs: '0'}".into(), "applied c=1,9; applied c=8"),
    ] {
        assert_eq!(answer(&[("settings", &text)]), expected, "{text}");
    }
}

#[test]
fn what_is_not_modelled_is_named() {
    for (text, name) in [
        (profile("", "cpu: {reserved: 0, later: 1}"), "spec.cpu.later"),
        (profile("", "cpu: {reserved: 0}, additionalKernelArgs: ['mitigations=auto,nosmt']"), "mitigations=auto,nosmt"),
        (profile("", "cpu: {reserved: 0}") + "\n---\n{kind: Tuned, spec: {data: 'cmdline=maxcpus=4'}}", "maxcpus=4"),
        ("{kind: KubeletConfig, spec: {autoSizingReserved: true, kubeletConfig: {cpuManagerPolicy: static}}}".into(), "autoSizingReserved"),
        (FIELDS.replacen('{', "{systemPartition: {cpuset: '0'}, ", 1), "systemPartition"),
        (format!("kubelet --config=/etc/kubelet.yaml {FLAGS}"), "configuration file"),
        ("{kind: KubeletConfig, spec: {kubeletConfig: {cpuManagerPolicy: static, kubeReserved: {cpu: 500m}, systemReserved: {memory: 1Gi}}}}\n---\n".to_owned() + &profile("", ""), "only one"),
        (format!("{{kind: NodeConfig, spec: {{kubelet: {{config: {FIELDS}}}}}}}"), "kubeReservedCgroup"),
        ("machine: {type: controlplane, kubelet: {extraConfig: {kubeReserved: {cpu: 3}}}}\n---\nmachine: {type: worker, kubelet: {extraConfig: {cpuManagerPolicy: static}}}".into(), "for controlplane and for worker"),
        (profile("", "cpu: {reserved: 0}") + "\n---\n{kind: MachineConfig, metadata: {labels: {role: master}}, spec: {kernelArguments: [nosmt]}}", "for worker and for master"),
        (format!("#!/bin/sh\nbootstrap.sh c --kubelet-extra-args \"{FLAGS} $MORE\""), "$MORE"),
        (format!("#!/bin/sh\nif a; then\nbootstrap.sh c --kubelet-extra-args '{FLAGS}'\nelse\nbootstrap.sh c\nfi"), "several ways"),
        ("{kind: Service}".into(), "no file gives kubelet's settings"),
    ] {
        let answer = answer(&[("settings", &text)]);
        assert!(answer.matches("not exact").count() == 2 && answer.contains(name), "{text}: {answer}");
    }
}

#[test]
fn what_kubelet_would_refuse_is_refused() {
    let checkpoint = |policy: &str, shared: &str, entries: &str| {
        format!(r#"{{"policyName":"{policy}","defaultCpuSet":"{shared}","entries":{{{entries}}},"checksum":0}}"#)
    };
    let by_amount = "{cpuManagerPolicy: static, kubeReserved: {cpu: 2}}";
    for (settings, state, reason) in [
        (FIELDS, checkpoint("none", "", ""), "written under policy none"),
        (FIELDS, checkpoint("static", "0-7", ""), "missing from the shared pool: 8-9"),
        (FIELDS, checkpoint("static", "0-31", ""), "not online: 16-31"),
        (by_amount, checkpoint("static", "0-14", ""), "leaves out online CPUs: 15"),
        (by_amount, checkpoint("static", "0-7,9-15", r#""u":{"c":"8"}"#), "missing from the shared pool: 8"),
        ("cpuManagerPolicy: static", "#".into(), "needs reserved CPUs"),
        ("cpuManagerPolicyOptions: {full-pcpus-only: 'true'}", "#".into(), "need cpuManagerPolicy static"),
        ("{reservedSystemCPUs: '0', kubeReservedCgroup: /runtime}", "#".into(), "kubeReservedCgroup"),
        (
            &by_amount.replacen('{', "{cpuManagerPolicyOptions: {align-by-socket: 'true'}, ", 1),
            "#".into(),
            "CPUManagerPolicyAlphaOptions",
        ),
        ("[Service]\nEnvironment=KUBELET_ARGS=--v=2 --cpu-manager-policy=static", "#".into(), "no quotes"),
    ] {
        let error = answer(&[("settings", settings), ("state", &state)]);
        assert!(error.starts_with("error: ") && error.contains(reason), "{settings} {state}: {error}");
    }
    // Under workload partitioning the reserved CPUs are in no pool.
    let partitioned = checkpoint("static", "1-7,9-15", "");
    assert_eq!(
        answer(&[("p", &profile("", "cpu: {reserved: '0,8'}")), ("s", &partitioned)]),
        "applied c=1,9; applied c=2"
    );
}

#[test]
fn what_cannot_be_known_is_not_exact_and_nor_is_what_follows() {
    let aligned = "{cpuManagerPolicy: static, reservedSystemCPUs: '0', topologyManagerPolicy: best-effort}";
    let with = |metadata: &str, spec: &str| {
        PODS.replacen("name: even}, spec: {", &format!("name: even, {metadata}}}, spec: {{{spec}"), 1)
    };
    let network = |annotations: &str| {
        format!("\n---\n{{kind: NetworkAttachmentDefinition, metadata: {{name: n, annotations: {{{annotations}}}}}}}")
    };
    let attached = with("annotations: {k8s.v1.cni.cncf.io/networks: other/n@eth1}", "");
    for (settings, pods, doubt) in [
        (aligned, attached.clone(), Some("add a device")),
        (aligned, attached.clone() + &network("k8s.v1.cni.cncf.io/resourceName: a/vf"), Some("add a device")),
        (aligned, attached.clone() + &network(""), None),
        (aligned, attached.replace("name: even", "name: even, uid: stored"), None),
        (FIELDS, attached.clone(), None),
        (FIELDS, with("labels: {sidecar.istio.io/inject: 'true'}", ""), Some("sidecar")),
        (FIELDS, with("labels: {sidecar.istio.io/inject: 'false'}", ""), None),
        (FIELDS, with("", "resourceClaims: [{name: gpu}], "), Some("DRA claim")),
    ] {
        let answer = run(&[("lscpu", &machine(2)), ("settings", settings), ("pods", &pods)]);
        let is_right = doubt
            .map_or(!answer.contains("not exact"), |doubt| answer.contains(doubt) && answer.contains("even leaves"));
        assert!(answer.starts_with("applied") && is_right, "{pods}: {answer}");
    }
    let closest = aligned.replacen('{', "{topologyManagerPolicyOptions: {prefer-closest-numa-nodes: 'true'}, ", 1);
    let wide = |distances| {
        run(&[("lscpu", &machine(4)), ("k", &closest), ("pods", &PODS.replace("cpu: 2", "cpu: 8")), ("d", distances)])
    };
    assert!(wide("#").contains("NUMA distances"), "{}", wide("#"));
    let known = wide("distances: [[10,12,32,32],[12,10,32,32],[32,32,10,12],[32,32,12,10]]");
    assert_eq!(known, "applied c=4-7,12-15; applied c=8");
}

#[test]
fn requests_must_fit_what_real_settings_leave_allocatable() {
    let pods = PODS.replacen("limits: {cpu: 2, memory: 1Gi}", "requests: {cpu: 11}", 1).replace("cpu: 1,", "cpu: 2,");
    assert_eq!(run(&[("lscpu", &machine(1)), ("k", FIELDS), ("pods", &pods)]), "applied; rejected node_full");
}

#[test]
fn a_topology_that_is_empty_or_unreadable_is_an_error() {
    for (name, text) in [
        ("lscpu.txt", ""),
        ("cpus.txt", "\n"),
        ("lscpu.txt", "ssh: no route"),
        ("cpus", "sh: lscpu: not found"),
        ("cpus", "# CPU,Core\n"),
    ] {
        let error = run(&[(name, text), ("pods", PODS)]);
        assert!(error.starts_with(&format!("error: {name}: ")), "{text}: {error}");
    }
}

#[test]
fn one_pod_is_read_within_a_scenarios_limits() {
    let pod = |count: usize| json!({"metadata": {"name": "du"}, "spec": {"containers": (0..count).map(|nth| json!({"name": format!("c{nth}")})).collect::<Value>()}});
    assert_eq!(read_pod(&pod(256).to_string()).unwrap().metadata.name.raw(), "du");
    // The plugin sends every field of its own `Pod`, with an empty namespace.
    let sent = read_pod(&pod(1).to_string()).unwrap();
    assert_eq!(read_pod(&serde_json::to_string(&sent).unwrap()).unwrap(), sent);
    for text in
        [&pod(257).to_string(), &pod(0).to_string(), "{}", "[]", r#"{"kind": "Service", "metadata": {"name": "a"}}"#]
    {
        assert!(read_pod(text).is_err(), "{text}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_damaged_form_is_answered_or_refused(form in prop::sample::select(known_forms()), at: prop::sample::Index, length in 0..12_usize, junk in "[-=:'\"\\\\ \n#{é]{0,3}") {
        let start = at.index(form.len());
        let text = format!("{}{junk}{}", &form[..start], &form[form.len().min(start + length)..]);
        let answer = answer(&[("settings", &text)]);
        prop_assert!(["applied", "rejected", "error: "].iter().any(|start| answer.starts_with(start)), "{}", answer);
    }
}
