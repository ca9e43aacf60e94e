//! Reads where interrupts and unbound kernel work may run.

use std::path::{Path, PathBuf};

use agent_engine::cpuset::CpuSet;
use agent_engine::text::Text;

use super::{numbered, optional, read_value};
use cli_common::input::InputError;

/// Below sysfs.
pub(crate) const WORKQUEUE_MASK: &str = "devices/virtual/workqueue/cpumask";

pub(crate) fn lines(proc_root: &Path) -> Result<Vec<u32>, InputError> {
    numbered(&proc_root.join("irq"), "")
}

pub(crate) fn affinity_file(proc_root: &Path, line: u32) -> PathBuf {
    proc_root.join(format!("irq/{line}/smp_affinity_list"))
}

/// The CPUs that it is delivered to, of those that it may use. None for a line that is not in use.
pub(crate) fn delivered_to(proc_root: &Path, line: u32) -> Result<CpuSet, InputError> {
    let allowed = affinity_file(proc_root, line);
    // Each handler has a directory there.
    if !super::list(&proc_root.join(format!("irq/{line}")))?.iter().any(|entry| entry.path().is_dir()) {
        return Ok(CpuSet::new());
    }
    optional(read_value(&allowed.with_file_name("effective_affinity_list")))?.map_or_else(|| read_value(&allowed), Ok)
}

/// Such as `24 nvme0q1`. A line that has been freed since has only its number.
pub(crate) fn name(sys_root: &Path, line: u32) -> Text {
    let devices = read_value::<String>(&sys_root.join(format!("kernel/irq/{line}/actions"))).unwrap_or_default();
    Text::excerpt(format!("{line} {devices}").trim_end())
}
