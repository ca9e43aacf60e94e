//! What this kernel lets the probes do, and how the agent's process IDs relate to the kernel's own.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use aya::programs::ProgramType;
use aya::sys::{BpfHelper, is_helper_supported};

use super::btf::Btf;
use cli_common::input::InputError;

/// The inode that the kernel gives its first PID namespace.
const HOST_PID_NAMESPACE: u64 = 0xefff_fffc;
const OWN_PID_NAMESPACE: &str = "/proc/self/ns/pid";

#[derive(Clone, Copy, Debug)]
#[expect(clippy::struct_excessive_bools, reason = "a kernel has each of them or not")]
pub(super) struct KernelSupport {
    pub is_realtime: bool,
    /// False where the ring buffer's lock can sleep, which a tracepoint must not.
    pub uses_ring: bool,
    /// False under `lockdown=confidentiality`.
    pub may_read_kernel: bool,
    /// Whether it has `bpf_get_current_task_btf`, from Linux 5.11.
    pub has_typed_current: bool,
    /// Whether it has `bpf_task_pt_regs`, from Linux 5.15.
    pub has_task_registers: bool,
    /// The inode of the agent's PID namespace, unless that is the host's. It is not on a node that is a container.
    pub nested_in: Option<u32>,
}

impl KernelSupport {
    /// Asks the kernel which BPF features it has and allows, and which PID namespace the agent is in.
    pub(super) fn find(btf: &Btf) -> Result<Self, InputError> {
        let path = Path::new(OWN_PID_NAMESPACE);
        let namespace = fs::metadata(path).map_err(|error| InputError::io(path, error))?.ino();
        // If the kernel will not even say, loading the programs gives the reason.
        let has = |helper| is_helper_supported(ProgramType::RawTracePoint, helper).unwrap_or(true);
        Ok(Self {
            // Only on PREEMPT_RT is a `spinlock_t` a mutex, which has a `wait_lock`.
            is_realtime: btf.offset("spinlock", "lock.wait_lock").is_some(),
            uses_ring: btf.offset("bpf_ringbuf", "spinlock.lock.wait_lock").is_none(),
            may_read_kernel: has(BpfHelper::BPF_FUNC_probe_read_kernel),
            has_typed_current: has(BpfHelper::BPF_FUNC_get_current_task_btf),
            has_task_registers: has(BpfHelper::BPF_FUNC_task_pt_regs),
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sources::test_tree::Tree;

    #[test]
    fn a_nested_agent_needs_its_own_procfs_and_no_lockdown() {
        let (own, other) = (Tree::with(&[]), Tree::with(&[]));
        own.link("self", &std::process::id().to_string());
        other.link("self", "0");
        let host = KernelSupport {
            is_realtime: false,
            uses_ring: true,
            may_read_kernel: true,
            has_typed_current: true,
            has_task_registers: true,
            nested_in: None,
        };
        let nested = KernelSupport { nested_in: Some(7), ..host };
        assert_eq!((host.pid_mismatch(other.root()), nested.pid_mismatch(own.root())), (None, None));
        assert!(nested.pid_mismatch(other.root()).unwrap().contains("hostPID"));
        let locked_down = KernelSupport { may_read_kernel: false, ..nested };
        assert!(locked_down.pid_mismatch(own.root()).unwrap().contains("lockdown"));
    }
}
