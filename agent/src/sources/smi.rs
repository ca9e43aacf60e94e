//! Counts system management interrupts with perf's `msr/smi/` event, which Intel's CPUs have.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::FromRawFd;
use std::path::{Path, PathBuf};

use agent_engine::cpuset::{Cpu, CpuSet};
use aya_obj::generated::{PERF_FLAG_FD_CLOEXEC, perf_event_attr};

use super::{optional, read_value};
use cli_common::input::InputError;

pub(crate) struct SmiCounter {
    /// The `msr` PMU's directory in sysfs.
    pmu: PathBuf,
    /// The CPU on which it counts, the event, and its last count.
    open: Option<(Cpu, File, u64)>,
}

impl SmiCounter {
    /// Prepares to count system management interrupts through the `msr` PMU.
    pub(crate) fn new(sys_root: &Path) -> Self {
        Self { pmu: sys_root.join("bus/event_source/devices/msr"), open: None }
    }

    /// The SMIs since the last call; `None` on a machine that does not count them. An SMI stops every CPU, and reading
    /// another CPU's counter is an IPI, so it counts on one of `housekeeping`.
    pub(crate) fn since_last(&mut self, housekeeping: &CpuSet) -> Result<Option<u64>, InputError> {
        self.open.take_if(|(cpu, ..)| !housekeeping.contains(*cpu));
        let Some((_, event, last)) = &mut self.open else {
            self.open = housekeeping.first().map_or(Ok(None), |cpu| self.open_on(cpu))?;
            return Ok(self.open.as_ref().map(|_| 0));
        };
        let mut bytes = [0; 8];
        event.read_exact(&mut bytes).map_err(|error| InputError::io(&self.pmu, error))?;
        let count = u64::from_ne_bytes(bytes);
        Ok(Some(count.saturating_sub(std::mem::replace(last, count))))
    }

    /// Opens the perf event that counts SMIs on `cpu`; `None` on a machine that has none.
    fn open_on(&self, cpu: Cpu) -> Result<Option<(Cpu, File, u64)>, InputError> {
        let path = self.pmu.join("events/smi");
        let Some(event) = optional(read_value::<String>(&path))? else { return Ok(None) };
        let config = event.strip_prefix("event=0x").and_then(|digits| u64::from_str_radix(digits, 16).ok());
        // SAFETY: it holds only integers.
        let mut attributes: perf_event_attr = unsafe { std::mem::zeroed() };
        attributes.type_ = read_value(&self.pmu.join("type"))?;
        attributes.size = size_of::<perf_event_attr>().try_into().unwrap_or_default();
        attributes.config = config.ok_or_else(|| InputError::invalid(&path, "it names no event"))?;
        // SAFETY: the attributes outlive the call, which returns a new descriptor or -1.
        let opened = unsafe {
            libc::syscall(libc::SYS_perf_event_open, &raw const attributes, -1, cpu.number(), -1, PERF_FLAG_FD_CLOEXEC)
        };
        match i32::try_from(opened) {
            // SAFETY: nothing else has the descriptor.
            Ok(descriptor @ 0..) => Ok(Some((cpu, unsafe { File::from_raw_fd(descriptor) }, 0))),
            _ => Err(match io::Error::last_os_error() {
                // Debian's and Ubuntu's kernel.perf_event_paranoid above 2 refuses perf events to CAP_PERFMON.
                error if error.kind() == io::ErrorKind::PermissionDenied => {
                    InputError::invalid(&path, format_args!("{error}: on this kernel a perf event needs CAP_SYS_ADMIN"))
                }
                error => InputError::io(&path, error),
            }),
        }
    }
}
