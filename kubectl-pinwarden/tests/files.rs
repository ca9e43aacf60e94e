//! `simulate` and `checkpoint`, on files as people keep them.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

/// Runs `command` on files with these contents, in this order. Returns the exit status and all the output.
fn run(command: &str, files: &[&str], format: &str) -> (i32, String) {
    let dir = tempfile::tempdir().expect("a directory");
    let names: Vec<_> = (0..files.len()).map(|index| format!("{index}.yaml")).collect();
    names.iter().zip(files).try_for_each(|(name, text)| fs::write(dir.path().join(name), text)).expect("files");
    let mut plugin = Command::new(env!("CARGO_BIN_EXE_kubectl-pinwarden"));
    let ended = plugin.current_dir(&dir).args([command, "-o", format]).args(names).output().expect("it runs");
    (ended.status.code().unwrap_or(-1), String::from_utf8_lossy(&[ended.stdout, ended.stderr].concat()).into())
}

/// The JSON output of `simulate` on files with these contents.
fn simulate(files: &[&str]) -> Value {
    let (_, output) = run("simulate", files, "json");
    serde_json::from_str(&output).unwrap_or_else(|_| panic!("{files:?}: {output}"))
}

/// Simulates, and returns each step's CPUs, or its refusal reason, or `shared`.
fn answers(files: &[&str]) -> Vec<String> {
    let answer = |step: &Value| step["cpus"]["app"].as_str().or(step["reason"].as_str()).unwrap_or("shared").to_owned();
    simulate(files)["steps"].as_array().into_iter().flatten().map(answer).collect()
}

/// Asserts that `simulate` exits 2 with an error that contains each of `words`.
#[track_caller]
fn assert_refused(files: &[&str], words: &[&str]) {
    let (code, output) = run("simulate", files, "text");
    assert!(code == 2 && words.iter().all(|word| output.contains(word)), "{words:?}: {output}");
}

/// Concatenates `row(cpu, core)` for 12 CPUs on six cores, with CPUs N and N+6 on core N.
fn rows(row: impl Fn(u32, u32) -> String) -> String {
    (0..12).map(|cpu| row(cpu, cpu % 6)).collect()
}

/// The output of `lscpu -p` on a 12-CPU machine.
fn machine() -> String {
    "# The following is the parsable format\n# CPU,Core,Socket,Node,,L1d,L1i,L2,L3\n".to_owned()
        + &rows(|cpu, core| format!("{cpu},{core},0,0,,{core},{core},{core},0\n"))
}

/// The spec of a Guaranteed pod with `cpus` CPUs.
fn spec(cpus: u32) -> Value {
    json!({"containers": [{"name": "app", "resources": {"limits": {"cpu": cpus, "memory": "1Gi"}}}]})
}

/// The manifest of a Guaranteed pod with `cpus` CPUs.
fn pod(name: &str, cpus: u32) -> Value {
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec(cpus)})
}

/// A Kubernetes `List` of `items`, as JSON.
fn list(items: &[Value]) -> String {
    json!({"kind": "List", "items": items}).to_string()
}

#[test]
fn settings_are_read_from_files_and_from_one_stream_and_what_is_assumed_is_noted() {
    let flags = "KUBELET_ARGS=--cpu-manager-policy=static --reserved-cpus=0-1,6-7 --cpu-manager-policy-options=full-pcpus-only=true";
    let (machine, pods) = (machine(), list(&[pod("even", 2), pod("odd", 1)]));
    for marked in [flags.to_owned(), format!("\u{feff}{flags}\r\n")] {
        assert_eq!(answers(&[&machine, &marked, &pods]), ["2,8", "smt_alignment"]);
    }
    assert_eq!(answers(&[&[&*machine, flags, &pods].join("\n---\n")]), ["2,8", "smt_alignment"]);
    let notes = |settings: &str| simulate(&[&machine, settings, &pods])["notes"].to_string();
    assert!(notes(flags).contains("reservedSystemCPUs") && notes("kind: Service").contains("taken for static"));
    assert!(notes("kind: KubeletConfiguration").contains("none, which pins nothing"));
}

#[test]
fn pods_that_do_not_run_neither_stand_for_their_workload_nor_displace_others() {
    let (mut rejected, mut waiting) = (pod("du-x", 2), pod("waiting", 10));
    rejected["metadata"]["ownerReferences"] = json!([{"kind": "ReplicaSet", "name": "du"}]);
    rejected["status"] = json!({"phase": "Failed"});
    waiting["status"] = json!({"conditions": [{"type": "PodScheduled", "status": "False"}]});
    let set = json!({"kind": "ReplicaSet", "metadata": {"name": "du"}, "spec": {"template": {"spec": spec(4)}}});
    assert_eq!(answers(&[&machine(), &list(&[waiting, rejected, set])]), ["0-1,6-7", "not_enough_cpus"]);
}

#[test]
fn each_form_of_lscpu_is_a_topology() {
    let extended = "CPU NODE SOCKET CORE L1d:L1i:L2:L3 ONLINE\n".to_owned()
        + &rows(|cpu, core| format!("{cpu:>3}    0      0    {core} {core}:{core}:{core}:0          yes\n"));
    let cpus: Vec<_> =
        (0..12).map(|cpu| json!({"cpu": cpu, "node": 0, "socket": 0, "core": cpu % 6, "online": true})).collect();
    for topology in [machine(), machine().replace('\n', "\r\n"), extended, json!({"cpus": cpus}).to_string()] {
        assert_eq!(answers(&[&topology, &list(&[pod("du", 4)])]), ["0-1,6-7"], "{topology}");
    }
    assert_refused(&[&machine().replace("\n3,3,", "\n,3,")], &["0.yaml", "has no CPU"]);
    assert_refused(&["CPU(s): 12\nThread(s) per core: 2\n"], &["0.yaml", "lscpu -p"]);
    assert_refused(&[&list(&[pod("du", 4)])], &["no file gives the node's topology"]);
}

#[test]
fn workloads_give_their_replicas_and_the_rest_is_listed() {
    let workload = |kind: &str, count: &str| json!({"kind": kind, "metadata": {"name": kind.to_lowercase()}, "spec": {count: 2, "template": {"spec": spec(1)}}});
    let ended =
        |phase: &str| json!({"kind": "Pod", "metadata": {"name": phase}, "spec": spec(4), "status": {"phase": phase}});
    let objects = [
        ended("Succeeded"),
        ended("Failed"),
        json!({"kind": "Service", "metadata": {"name": "n3"}}),
        workload("Deployment", "replicas"),
        workload("StatefulSet", "replicas"),
        workload("Job", "parallelism"),
    ];
    let files = [&*machine(), &list(&objects)];
    assert_eq!(answers(&files), ["0", "6", "1", "7", "2", "8"]);
    let left_out = simulate(&files)["left_out"].to_string();
    assert!(
        ["Succeeded has finished", "Failed has failed", "Service n3"].iter().all(|what| left_out.contains(what)),
        "{left_out}"
    );
}

#[test]
fn what_may_take_cpus_and_is_not_understood_is_refused_by_name() {
    let vm = json!({"apiVersion": "kubevirt.io/v1", "kind": "VirtualMachineInstance", "metadata": {"name": "fw"}, "spec": {"domain": {}}});
    assert_refused(&[&machine(), &vm.to_string()], &["1.yaml", "VirtualMachineInstance fw", "virt-launcher"]);
    let custom = json!({"kind": "Kafka", "metadata": {"name": "bus"}, "spec": {"broker": spec(2)["containers"][0]}});
    assert_refused(&[&machine(), &custom.to_string()], &["Kafka bus", "give its pods"]);
}

#[test]
fn a_snapshot_or_a_checkpoint_is_the_starting_state() {
    let checkpoint = r#"{"policyName":"static","defaultCpuSet":"1-5,7-11","entries":{"u":{"c":"0,6"}},"checksum":0}"#;
    assert_eq!(answers(&[&machine(), checkpoint, &list(&[pod("du", 2)])]), ["1,7"]);
    let snapshot = include_str!("../../agent/tests/snapshots/widened-neighbour.json");
    assert_eq!(answers(&[snapshot, &list(&[pod("du", 2)])]), ["4-5"]);
    let with_one_setting = [snapshot, "topologyManagerPolicy: restricted", &list(&[pod("du", 1), pod("large", 10)])];
    assert_eq!(answers(&with_one_setting), ["1", "node_full"], "CPU 0 stays reserved, and requests are counted");
    let finished = json!({"kind": "Pod", "metadata": {"name": "job", "uid": "u"}, "status": {"phase": "Succeeded"}});
    assert_eq!(answers(&[&machine(), checkpoint, &list(&[finished, pod("du", 2)])]), ["0,6"]);
    assert_refused(&[snapshot, checkpoint], &["1.yaml", "give only one"]);
}

#[test]
fn a_prediction_on_uneven_cores_is_not_exact() {
    let hybrid = "# CPU,Core,Socket,Node\n0,0,0,0\n1,0,0,0\n2,1,0,0\n3,1,0,0\n4,2,0,0\n5,3,0,0\n";
    let step = simulate(&[hybrid, &list(&[pod("du", 2)])])["steps"][0].take();
    assert!(
        step["exact"] == false && step["inexact_reason"].to_string().contains("different numbers of threads"),
        "{step}"
    );
    assert_eq!(simulate(&[&machine(), "kubelet: {}", &list(&[pod("du", 2)])])["steps"][0]["exact"], true);
}

#[test]
fn errors_say_what_to_do_in_the_files_own_terms() {
    assert_refused(&[&machine(), "cpuManagerPolicy: STATIC"], &["1.yaml", "kubelet spells this static"]);
    assert_refused(&[&machine(), "kubelet:\n\u{a0}\u{a0}cpuManagerPolicy: static"], &["line 2", "no-break space"]);
    assert_refused(&[&machine(), "{kind: Job, spec: {template: {}}}"], &["Job: metadata.name"]);
    let manifest = pod("du", 7).to_string().replace('7', "\"seven\"");
    assert_refused(&[&machine(), &manifest], &["Pod du: spec.containers[0].resources.limits", "seven"]);
}

#[test]
fn checkpoint_says_which_kubelets_would_refuse_a_sound_file() {
    for (file, words) in [
        (
            r#"{"policyName":"static","defaultCpuSet":"0-3","entries":{"u":{"c":"3"}},"checksum":0}"#,
            "also in the shared pool: 3",
        ),
        (
            r#"{"policyName":"static","defaultCpuSet":"","entries":{"u":{"c":"3"}},"checksum":0}"#,
            "the shared pool is empty",
        ),
        (r#"{"policyName":"static","defaultCpuSet":"0-2","entries":{"9f":"3"},"checksum":0}"#, "from 1.37 on"),
    ] {
        let (_, output) = run("checkpoint", &[file], "text");
        assert!(output.contains("refuse") && output.contains(words), "{output}");
    }
    let (code, output) = run("checkpoint", &[r#"{"policyName":"static","defaultCpuSet":"0-3","checksum":0}"#], "text");
    assert!(code == 0 && !output.contains("refuse"), "{output}");
}
