use agent_engine::kubelet::config::{CpuPolicy, KubeletConfig};

use super::config::ConfigError;
use super::*;
use crate::sources::test_tree::Tree;

const ROOT: &str = "Uid:\t0\t0\t0\t0\nNSpid:\t50\n";
const SERVICE: &str = "0::/system.slice/kubelet.service\n";
const STATIC: &str = "kind: KubeletConfiguration\ncpuManagerPolicy: static\nreservedSystemCPUs: \"0\"\n";

/// Adds a process to a fake procfs.
fn add_process(tree: &Tree, pid: u32, command: &str, status: &str, cgroup: &str) {
    let name = command.split(' ').next().unwrap();
    tree.write(&format!("{pid}/comm"), &format!("{name}\n"));
    tree.write(&format!("{pid}/cmdline"), &format!("{}\0", command.replace(' ', "\0")));
    tree.write(&format!("{pid}/stat"), &format!("{pid} ({name}) {}", format!("{pid} ").repeat(50)));
    tree.write(&format!("{pid}/status"), status);
    tree.write(&format!("{pid}/cgroup"), cgroup);
}

/// A fake procfs with these files, in which root runs `command` as PID 50.
fn node(command: &str, files: &[(&str, &str)]) -> Tree {
    let tree = Tree::with(files);
    add_process(&tree, 50, command, ROOT, SERVICE);
    tree
}

/// Reads the configuration of the kubelet in `tree`, with `given` as `--kubelet-config`.
fn config(tree: &Tree, given: Option<&str>) -> Result<KubeletConfig, ConfigError> {
    read_config(find(tree.root()).as_ref(), given.map(|name| tree.root().join(name)).as_deref())
}

#[test]
fn a_process_that_only_has_the_name_is_not_kubelet() {
    let tree = Tree::with(&[]);
    add_process(&tree, 10, "kubelet", ROOT, "0::/../../kubepods-burstable-pod12_ab.slice/cri-containerd-1.scope\n");
    add_process(&tree, 11, "kubelet", "Uid:\t1000\t1000\t1000\t1000\n", "0::/user.slice\n");
    add_process(&tree, 12, "kubelet", "Uid:\t0\t0\t0\t0\nNSpid:\t12\t1\n", "0::/system.slice/docker-1.scope\n");
    assert!(config(&tree, None).unwrap_err().to_string().contains("--kubelet-config"));

    add_process(&tree, 50, "kubelet", ROOT, SERVICE);
    add_process(&tree, 60, "kubelet --version", ROOT, "0::/user.slice\n");
    let kubelet = find(tree.root()).unwrap();
    assert!(kubelet.pid == Pid(50) && kubelet.is_running());
    tree.write("50/stat", &format!("50 (reused) {}", "99 ".repeat(50)));
    assert!(!kubelet.is_running());
}

#[test]
fn files_are_read_in_kubelets_root_and_in_its_order() {
    let tree = node(
        "kubelet --config /etc/kubelet.yaml --config-dir=conf.d --topology-manager-scope=pod",
        &[
            (
                "50/root/store/kubelet.yaml",
                &format!("\u{feff}---\r\n# ours\r\n{STATIC}cpuManagerPolicy: static\n---\n"),
            ),
            ("50/cwd/conf.d/10-a.conf", "kind: KubeletConfiguration\nreservedSystemCPUs: 0-1\ncpuCFSQuota: false"),
            (
                "50/cwd/conf.d/20/b.conf",
                "{\n\t\"reservedSystemCPUs\": \"0-2\", \"topologyManagerScope\": \"container\"}",
            ),
            ("50/cwd/conf.d/30.conf.bak", "reservedSystemCPUs: 0-3"),
        ],
    );
    tree.link("50/root/etc/kubelet.yaml", "/store/kubelet.yaml");
    let config = config(&tree, None).unwrap();
    assert_eq!((config.cpu_policy, config.cfs_quota), (CpuPolicy::Static, false));
    assert_eq!(format!("{} {}", config.reserved_cpus, config.topology_scope), "0-2 pod");
}

#[test]
fn a_given_file_stands_in_for_one_out_of_reach() {
    let tree = node("kubelet --config=/etc/k.yaml --config-dir=/etc/k.d --reserved-cpus=4", &[("given", STATIC)]);
    let error = config(&tree, None).unwrap_err().to_string();
    assert!(error.starts_with("/etc/k.d: ") && error.contains("--kubelet-config"), "{error}");
    let config = config(&tree, Some("given")).unwrap();
    assert_eq!(format!("{} {}", config.cpu_policy, config.reserved_cpus), "static 4");
}

#[test]
fn embedded_kubelets_are_read_from_their_distributions_files() {
    let k3s = [
        ("50/root/etc/rancher/k3s/config.yaml", "kubelet-arg:\n  - cpu-manager-policy=static\n"),
        ("50/root/etc/rancher/k3s/config.yaml.d/a.yaml", "kubelet-arg+: root-dir=/data/kubelet\n"),
        ("50/root/var/lib/rancher/k3s/agent/etc/kubelet.conf.d/10.conf", "reservedSystemCPUs: \"0\""),
    ];
    let microk8s = [
        (
            "50/root/data/7/args/kubelet",
            "# --config=/old\n--config \"${SNAP_DATA}/k.yaml\"\n--root-dir=/data/kubelet\n",
        ),
        ("50/root/data/7/k.yaml", STATIC),
    ];
    for tree in [node("k3s-server server", &k3s), node("kubelite --kubelet-args-file=/data/7/args/kubelet", &microk8s)]
    {
        let config = config(&tree, None).unwrap();
        assert_eq!(format!("{} {}", config.cpu_policy, config.reserved_cpus), "static 0");
        assert_eq!(find(tree.root()).unwrap().root_dir(), Some("/data/kubelet".into()));
    }
    assert!(matches!(config(&node("k3s-agent agent", &[]), None), Err(ConfigError::HiddenFlags)));
}

#[test]
fn openshifts_file_is_looked_for_in_kubelets_root() {
    let tree = node("kubelet --config=/k.yaml", &[("50/root/k.yaml", STATIC)]);
    assert!(!config(&tree, None).unwrap().workload_partitioning);
    tree.write("50/root/etc/kubernetes/openshift-workload-pinning", "");
    assert!(config(&tree, None).unwrap().workload_partitioning);

    let hidden = node("kubelet", &[("given", STATIC)]);
    assert!(config(&hidden, Some("given")).is_ok());
    assert!(find(hidden.root()).unwrap().partitions_workloads().is_err());
}

#[test]
fn a_given_file_excuses_only_what_is_out_of_reach() {
    let command = "kubelet --config-dir=/k.d --reserved-cpus=4";
    let dangling = node(command, &[("given", STATIC)]);
    dangling.link("50/root/k.d/a.conf", "/gone");
    assert_eq!(config(&dangling, Some("given")).unwrap().reserved_cpus.to_string(), "4");

    let looping = node(command, &[("given", STATIC)]);
    looping.link("50/root/k.d/a.conf", "a.conf");
    assert!(config(&looping, Some("given")).unwrap_err().to_string().starts_with("/k.d/a.conf: "));
}

#[test]
fn processes_that_cannot_be_listed_are_not_a_missing_kubelet() {
    let tree = Tree::with(&[]);
    assert!(matches!(search(tree.root()), Ok(None)) && search(&tree.root().join("missing")).is_err());
}
