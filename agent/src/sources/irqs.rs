//! Reads where interrupts and unbound kernel work may run.

use std::path::{Path, PathBuf};

use agent_engine::cpuset::CpuSet;
use agent_engine::text::Text;

use super::{numbered, optional, read_value};
use cli_common::input::InputError;

/// Relative to the sysfs root.
pub(crate) const WORKQUEUE_MASK: &str = "devices/virtual/workqueue/cpumask";

/// The numbers of the node's interrupt lines.
pub(crate) fn lines(proc_root: &Path) -> Result<Vec<u32>, InputError> {
    numbered(&proc_root.join("irq"), "")
}

/// The path of the file that sets an interrupt's affinity.
pub(crate) fn affinity_file(proc_root: &Path, line: u32) -> PathBuf {
    proc_root.join(format!("irq/{line}/smp_affinity_list"))
}

/// The interrupt's effective affinity, or its allowed CPUs if the kernel shows none. Empty for an unused line.
pub(crate) fn delivered_to(proc_root: &Path, line: u32) -> Result<CpuSet, InputError> {
    let allowed = affinity_file(proc_root, line);
    // Each handler has a directory there.
    if !super::list(&proc_root.join(format!("irq/{line}")))?.iter().any(|entry| entry.path().is_dir()) {
        return Ok(CpuSet::new());
    }
    optional(read_value(&allowed.with_file_name("effective_affinity_list")))?.map_or_else(|| read_value(&allowed), Ok)
}

/// The interrupt's number and handlers, such as `24 nvme0q1`. A freed line has only its number.
pub(crate) fn name(sys_root: &Path, line: u32) -> Text {
    let devices = read_value::<String>(&sys_root.join(format!("kernel/irq/{line}/actions"))).unwrap_or_default();
    Text::excerpt(format!("{line} {devices}").trim_end())
}
