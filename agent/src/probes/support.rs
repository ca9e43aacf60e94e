//! What this kernel lets the probes do, and how the agent's process IDs relate to the kernel's own.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use agent_engine::text::Text;
use aya::programs::ProgramType;
use aya::sys::{BpfHelper, is_helper_supported};

use super::btf::Btf;
use cli_common::input::InputError;

/// The inode that the kernel gives its first PID namespace.
const HOST_PID_NAMESPACE: u64 = 0xefff_fffc;
const OWN_PID_NAMESPACE: &str = "/proc/self/ns/pid";

#[derive(Clone, Copy, Debug)]
pub(super) struct KernelSupport {
    pub is_realtime: bool,
    /// False where the ring buffer's lock can sleep, which a tracepoint must not.
    pub uses_ring: bool,
    /// False under `lockdown=confidentiality`.
    pub may_read_kernel: bool,
    /// The inode of the agent's PID namespace, unless that is the host's. It is not on a node that is a container.
    pub nested_in: Option<u32>,
}

impl KernelSupport {
    pub(super) fn find(btf: &Btf) -> Result<Self, InputError> {
        let path = Path::new(OWN_PID_NAMESPACE);
        let namespace = fs::metadata(path).map_err(|error| InputError::io(path, error))?.ino();
        // If the kernel will not even say, loading the programs gives the reason.
        let helper = is_helper_supported(ProgramType::RawTracePoint, BpfHelper::BPF_FUNC_probe_read_kernel);
        Ok(Self {
            // Only on PREEMPT_RT is a `spinlock_t` a mutex, which has a `wait_lock`.
            is_realtime: btf.offset("spinlock", "lock.wait_lock").is_some(),
            uses_ring: btf.offset("bpf_ringbuf", "spinlock.lock.wait_lock").is_none(),
            may_read_kernel: helper.unwrap_or(true),
            nested_in: u32::try_from(namespace).ok().filter(|_| namespace != HOST_PID_NAMESPACE),
        })
    }

    /// Why the tasks that the probes report cannot be found under `proc_root`.
    pub(super) fn pid_mismatch(self, proc_root: &Path) -> Option<&'static str> {
        self.nested_in?;
        if !self.may_read_kernel {
            return Some("this node is itself a container, and the kernel's lockdown hides its process IDs");
        }
        let is_ours = fs::read_link(proc_root.join("self")).is_ok_and(|own| own == *std::process::id().to_string());
        (!is_ours).then_some("the agent is in another PID namespace than --proc-root; run it with hostPID")
    }
}

/// The message for a kernel before 6.1. Use it only once a probe has been refused, since vendors backport BPF.
pub(super) fn too_old(release: &str) -> Option<Text> {
    let mut numbers = release.split(|letter: char| !letter.is_ascii_digit()).map(str::parse::<u32>);
    let version = (numbers.next()?.ok()?, numbers.next()?.ok()?);
    let why = "is too old for the probes: use 6.1 or later, or a vendor's kernel that has its BPF";
    (version < (6, 1)).then(|| format!("Linux {} {why}", Text::excerpt(release)).into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sources::test_tree::Tree;

    #[test]
    fn only_a_kernel_before_6_1_is_called_too_old() {
        let releases = ["5.10.0-46-cloud-amd64", "6.0", "6.1.0", "6.12-rt", "10.0.1", "custom"];
        assert_eq!(releases.map(|release| too_old(release).is_some()), [true, true, false, false, false, false]);
    }

    #[test]
    fn a_nested_agent_needs_its_own_procfs_and_no_lockdown() {
        let (own, other) = (Tree::with(&[]), Tree::with(&[]));
        own.link("self", &std::process::id().to_string());
        other.link("self", "0");
        let host = KernelSupport { is_realtime: false, uses_ring: true, may_read_kernel: true, nested_in: None };
        let nested = KernelSupport { nested_in: Some(7), ..host };
        assert_eq!((host.pid_mismatch(other.root()), nested.pid_mismatch(own.root())), (None, None));
        assert!(nested.pid_mismatch(other.root()).unwrap().contains("hostPID"));
        let locked_down = KernelSupport { may_read_kernel: false, ..nested };
        assert!(locked_down.pid_mismatch(own.root()).unwrap().contains("lockdown"));
    }
}
