//! Reads and sets irqbalance's banned CPUs through its socket.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use agent_engine::cpu_mask;
use agent_engine::cpuset::CpuSet;

use super::{list, optional, read_value};
use cli_common::input::{InputError, SizeLimit};

const TIMEOUT: Duration = Duration::from_secs(5);
/// The reply lists every banned interrupt, so it can be long.
const ANSWER_LIMIT: SizeLimit = SizeLimit::mib(1);

pub(crate) struct Irqbalance(PathBuf);

impl Irqbalance {
    /// Finds the running irqbalance, if it has a socket.
    pub(crate) fn find(proc_root: &Path) -> Result<Option<Self>, InputError> {
        let is_live = |socket: &PathBuf| {
            let pid =
                socket.file_name().and_then(|name| name.to_str()?.strip_prefix("irqbalance")?.strip_suffix(".sock"));
            let comm = pid.map(|pid| read_value::<String>(&proc_root.join(pid).join("comm")));
            comm.is_some_and(|comm| comm.is_ok_and(|comm| comm == "irqbalance"))
        };
        let entries = optional(list(&proc_root.join("1/root/run/irqbalance")))?.unwrap_or_default();
        Ok(entries.iter().map(std::fs::DirEntry::path).find(is_live).map(Self))
    }

    /// The CPUs that irqbalance keeps interrupts off.
    pub(crate) fn banned(&self) -> Result<CpuSet, InputError> {
        let answer = self.send("setup")?;
        let mask = answer.rsplit_once("BANNED").map(|(_, mask)| mask.trim_matches(['\0', ' ', '\n']));
        mask.and_then(cpu_mask::parse).ok_or_else(|| InputError::invalid(&self.0, "its answer has no banned CPUs"))
    }

    /// Replaces irqbalance's list of banned CPUs, from its next round on.
    pub(crate) fn ban(&self, cpus: &CpuSet) -> Result<(), InputError> {
        self.send(&if cpus.is_empty() { "settings cpus NULL".into() } else { format!("settings cpus {cpus}") })
            .map(drop)
    }

    /// Sends one command and returns the reply.
    fn send(&self, command: &str) -> Result<String, InputError> {
        let exchange = || -> io::Result<String> {
            let (mut stream, mut answer) = (UnixStream::connect(&self.0)?, String::new());
            // irqbalance accepts only messages with root's credentials, which `SO_PASSCRED` makes the kernel attach.
            rustix::net::sockopt::set_socket_passcred(&stream, true)?;
            stream.set_read_timeout(Some(TIMEOUT))?;
            stream.write_all(command.as_bytes())?;
            stream.take(ANSWER_LIMIT.0).read_to_string(&mut answer)?;
            Ok(answer)
        };
        exchange().map_err(|error| InputError::io(&self.0, error))
    }
}
