//! The running node, as a scenario sees it. This file boots and cleans it, and gives access to its shell and files.
//! The submodules add kubelet, pods and the agent.

pub mod agent;
pub mod kubelet;
pub mod kubelet_config;
pub mod manifest;
pub mod metrics;
pub mod pods;
pub mod users;

use std::cell::{Cell, RefCell};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use lab_guest::{Operation, Reply};

use self::kubelet_config::Kubelet;
use crate::host::control_plane::ControlPlane;
use crate::host::guest::Guest;
use crate::host::vm::Vm;
use crate::host::wait::wait_until;

/// Stops the NRI relay, and widens the `QoS` slices, which outlive their pods.
const FORGET_MANAGE: &str = "rm -f /opt/nri/plugins/90-pinwarden; pkill -x pinwarden-nri || true
    for slice in /sys/fs/cgroup/kubepods*/*burstable* /sys/fs/cgroup/kubepods*/*besteffort*; do
      if grep -qs . $slice/cpuset.cpus; then
        case $slice in *.slice) systemctl set-property --runtime ${slice##*/} AllowedCPUs=;; esac
        echo 0-11 > $slice/cpuset.cpus
      fi
    done";

pub struct Lab {
    vm: Vm,
    plane: RefCell<ControlPlane>,
    guest: Guest,
    /// Kubelet's current configuration; `None` before it starts, and once a scenario has tampered with its state.
    kubelet: Cell<Option<Kubelet>>,
    undo: RefCell<Vec<String>>,
    logs: PathBuf,
}

/// How a command in the guest ended.
#[derive(Debug)]
pub struct Output {
    pub code: u8,
    pub stdout: String,
    pub stderr: String,
}

impl Lab {
    /// Boots a node as far as containerd; `prepare` starts kubelet.
    pub(super) fn boot(guest: Guest, logs: &Path) -> Result<Self> {
        fs::create_dir_all(logs)?;
        let mut plane = ControlPlane::start(logs)?;
        let vm = Vm::start(guest, &plane, logs)?;
        plane.finish_starting()?;
        vm.wait_for_boot()?;
        let lab = Self {
            vm,
            plane: RefCell::new(plane),
            guest,
            kubelet: Cell::default(),
            undo: RefCell::default(),
            logs: logs.to_owned(),
        };
        if guest == Guest::Arm64 {
            return Ok(lab);
        }
        lab.sh("systemctl start containerd; ctr -n k8s.io images import /etc/lab/work.tar")?;
        lab.create_runtime_classes()?;
        Ok(lab)
    }

    /// Readies a clean node for a scenario whose files go to `logs`.
    pub(super) fn prepare(&mut self, kubelet: Kubelet, logs: &Path) -> Result<()> {
        fs::create_dir_all(logs)?;
        logs.clone_into(&mut self.logs);
        if self.guest == Guest::Arm64 { Ok(()) } else { self.configure_kubelet(kubelet) }
    }

    /// Removes what a scenario left behind. `next` is the kubelet configuration that the next scenario needs.
    pub(super) fn clean(&self, next: Kubelet) -> Result<()> {
        let undo = || self.undo.take().iter().rev().try_for_each(|script| self.sh(script).map(drop));
        if self.guest == Guest::Arm64 {
            return undo();
        }
        self.sh("systemctl kill --signal=KILL pinwarden 2> /dev/null || true; systemctl stop pinwarden 'lab-*'")?;
        undo()?;
        self.sh(FORGET_MANAGE)?;
        self.start_api_server()?;
        self.sh("systemctl reset-failed; systemctl start containerd
                 rm -rf /var/lib/pinwarden /var/log/pinwarden.log /etc/kubernetes/manifests/*")?;
        self.kubectl(&[
            "delete",
            "daemonsets,deployments,jobs,replicasets,statefulsets,poddisruptionbudgets,resourcequotas,pods,events",
            "--all",
            "-A",
            "--force",
            "--wait=false",
        ])?;
        if self.kubelet.get() != Some(next) || self.guest.keeps_last_admission() {
            self.remove_kubelet_and_its_pods()?;
        } else {
            wait_until("the pods are gone", || self.is_empty())?;
        }
        // Kubelet collects these late, and the next scenario's pods have the same names.
        self.sh("rm -rf /var/log/pods/* /var/log/containers/*").map(drop)
    }

    /// Fails if the guest's kernel has panicked or QEMU has exited.
    pub(super) fn ensure_healthy(&self) -> Result<()> {
        self.vm.ensure_healthy()
    }

    /// The kernel, kubelet and runtime that this node was booted with.
    pub fn guest(&self) -> Guest {
        self.guest
    }

    /// The directory on the host for this scenario's logs and files.
    pub fn logs(&self) -> &Path {
        &self.logs
    }

    /// Runs a script in the guest with `sh -e`, as root, and returns its trimmed output. It must succeed.
    pub fn sh(&self, script: &str) -> Result<String> {
        let Output { code, stdout, stderr } = self.try_sh(script)?;
        ensure!(code == 0, "`{script}` exited with {code} in the guest: {stdout}{stderr}");
        Ok(stdout.trim().to_owned())
    }

    /// Runs a script in the guest, like `sh`, and returns its exit status and output even if it fails.
    pub fn try_sh(&self, script: &str) -> Result<Output> {
        let Reply { code, stdout, stderr } = self.vm.request(Operation::Shell, script, &[])?;
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Ok(Output { code, stdout: text(&stdout), stderr: text(&stderr) })
    }

    /// Reads a file of the guest, trimmed. Much cheaper than `cat`.
    pub fn read(&self, path: &str) -> Result<String> {
        let bytes = self.file_request(Operation::Read, path, &[]).with_context(|| format!("cannot read {path}"))?;
        Ok(String::from_utf8_lossy(&bytes).trim().to_owned())
    }

    /// Writes a file of the guest in place. The writer is `lab-guest` in `lab.service`.
    pub fn write(&self, path: &str, bytes: impl AsRef<[u8]>) -> Result<()> {
        let written = self.file_request(Operation::Write, path, bytes.as_ref());
        written.map(drop).with_context(|| format!("cannot write {path}"))
    }

    /// Copies a file from the host, as an executable.
    pub fn put(&self, from: &Path, to: &str) -> Result<()> {
        self.write(&format!("{to}.new"), fs::read(from).with_context(|| format!("cannot read {}", from.display()))?)?;
        self.sh(&format!("chmod +x {to}.new; mv {to}.new {to}")).map(drop)
    }

    /// Imports an OCI or Docker archive from the host into containerd.
    pub fn import_image(&self, archive: &Path) -> Result<()> {
        self.put(archive, "/tmp/image.tar")?;
        self.sh("ctr -n k8s.io images import /tmp/image.tar; rm /tmp/image.tar").map(drop)
    }

    /// Starts a command as the unit `lab-NAME.service`, which ends with the scenario.
    pub fn spawn(&self, name: &str, command: &str) -> Result<()> {
        self.sh(&format!("systemd-run --quiet --collect -p TimeoutStopSec=2 --unit=lab-{name} {command}")).map(drop)
    }

    /// Runs a script in the guest when the scenario ends, however it ends.
    pub fn undo_later(&self, script: &str) {
        self.undo.borrow_mut().push(script.to_owned());
    }

    /// Turns proactive compaction off for this scenario. It wakes kcompactd twice a second, on an isolated CPU if its
    /// NUMA node has no other.
    pub fn stop_proactive_compaction(&self) -> Result<()> {
        const PROACTIVENESS: &str = "/proc/sys/vm/compaction_proactiveness";
        self.undo_later(&format!("echo {} > {PROACTIVENESS}", self.read(PROACTIVENESS)?));
        self.write(PROACTIVENESS, "0")
    }

    /// The path of the administrator's kubeconfig.
    pub fn kubeconfig(&self) -> PathBuf {
        self.plane.borrow().kubeconfig()
    }

    /// A `helm` command for this cluster.
    pub fn helm(&self) -> Command {
        self.plane.borrow().client("helm")
    }

    pub fn stop_api_server(&self) {
        self.plane.borrow_mut().stop_api_server();
    }

    /// Runs `work` while the API server is stopped by a signal. Its connections stay open, and TCP still answers.
    pub fn with_api_server_frozen<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.plane.borrow().signal_api_server(rustix::process::Signal::STOP)?;
        let result = work();
        self.plane.borrow().signal_api_server(rustix::process::Signal::CONT).and(result)
    }

    pub fn start_api_server(&self) -> Result<()> {
        let mut plane = self.plane.borrow_mut();
        plane.start_api_server()?;
        plane.wait_for_api_server()
    }

    /// Asks the guest's server for an operation on `path`, which must succeed, and returns its output.
    fn file_request(&self, operation: Operation, path: &str, body: &[u8]) -> Result<Vec<u8>> {
        let reply = self.vm.request(operation, path, body)?;
        ensure!(reply.code == 0, "{}", String::from_utf8_lossy(&reply.stderr));
        Ok(reply.stdout)
    }
}
