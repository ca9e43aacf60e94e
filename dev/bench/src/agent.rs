//! Starts an agent, and reads its CPU and memory use from the kernel.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use agent_engine::status::{Status, Verdict};
use agent_engine::view::{Source, SourceState};
use anyhow::{Context, Result, ensure};
use lab_tools::workload::{Process, wait_for};
use tempfile::TempDir;

use crate::node::Node;
use crate::peers::{descriptors, field};
use crate::report::real;

pub struct Agent {
    pub process: Process,
    state: TempDir,
    address: SocketAddr,
}

impl Agent {
    /// Starts an agent on `node`, and waits until every promise is `held`.
    pub fn start(node: &Node) -> Result<Self> {
        let state = tempfile::tempdir()?;
        let log = state.path().join("log");
        node.write_store(&state.path().join("state"))?;
        let mut command = Command::new(&node.agent);
        command.arg("run").args(&node.flags).arg("--state-dir").arg(state.path().join("state"));
        command.arg("--listen=127.0.0.1:0").env_clear().stderr(File::create(&log)?);
        let process = Process::start(&mut command)?;
        let quote_log = || format!("the agent's log:\n{}", fs::read_to_string(&log).unwrap_or_default());
        let address = wait_for("the agent to name its port", || Ok(served_address(&fs::read_to_string(&log)?)));
        let agent = Self { process, address: address.with_context(quote_log)?, state };
        let held = wait_for("every promise to be held", || {
            let Ok(status) = agent.status() else { return Ok(None) };
            let held = status.containers.iter().filter(|container| container.verdict == Verdict::Held);
            Ok((held.count() == node.owners).then_some(()))
        });
        held.with_context(quote_log)?;
        Ok(agent)
    }

    pub fn state_dir(&self) -> PathBuf {
        self.state.path().join("state")
    }

    /// Fetches the agent's status.
    pub fn status(&self) -> Result<Status> {
        Ok(pinwarden::server::client::status(&self.state_dir())?)
    }

    /// Fetches the agent's snapshot.
    pub fn snapshot(&self) -> Result<serde_json::Value> {
        Ok(serde_json::to_value(pinwarden::server::client::snapshot(&self.state_dir())?)?)
    }

    /// Fails if the agent is blind or a source is down, which would understate the cost. The write and affinity probes
    /// may be down, since some kernels refuse fexit and kprobes.
    pub fn ensure_sources_up(&self) -> Result<()> {
        let Status { mut sources, blind, .. } = self.status()?;
        sources.retain(|source, state| {
            !matches!(source, Source::WriteProbes | Source::AffinityProbes) && *state != SourceState::Up
        });
        ensure!(sources.is_empty() && blind.is_empty(), "the agent does not see everything: {sources:?} {blind:?}");
        Ok(())
    }

    /// Runs `measure` under `pinwarden stalls --trace`, for the first container with a promise.
    pub fn while_tracing<T>(&self, measure: impl FnOnce() -> Result<T>) -> Result<T> {
        let wait_until_tracing = |is_wanted| {
            wait_for("the tracing to change", || {
                Ok((self.status()?.sources.contains_key(&Source::InterruptProbes) == is_wanted).then_some(()))
            })
        };
        let owner = self.status()?.containers.into_iter().next().context("there is no owner")?.subject;
        let mut command = Command::new(format!("/proc/{}/exe", self.process.pid()));
        command.args(["stalls", &format!("{}/{}", owner.namespace, owner.pod), "--trace=1h", "--state-dir"]);
        let request = Process::start(command.arg(self.state_dir()).stderr(Stdio::null()))?;
        wait_until_tracing(true)?;
        self.ensure_sources_up()?;
        let measured = measure();
        drop(request);
        wait_until_tracing(false).and(measured)
    }

    /// Fetches `/metrics` once, as Prometheus would.
    pub fn scrape(&self) -> Result<()> {
        let mut stream = TcpStream::connect(self.address)?;
        stream.set_read_timeout(Some(Duration::from_secs(10)))?;
        stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n")?;
        let mut answer = String::new();
        stream.read_to_string(&mut answer)?;
        ensure!(answer.contains("pinwarden_source_up"), "the scrape has no metrics");
        Ok(())
    }

    /// The CPU time of all the agent's threads, including those that have exited.
    pub fn cpu_time(&self) -> Result<Duration> {
        let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
        // SAFETY: each call writes one value, to a place of that type.
        let read = unsafe {
            libc::clock_getcpuclockid(self.process.pid().0.cast_signed(), &raw mut clock) == 0
                && libc::clock_gettime(clock, &raw mut time) == 0
        };
        ensure!(read, "cannot read the agent's CPU clock");
        Ok(Duration::new(time.tv_sec.try_into()?, time.tv_nsec.try_into()?))
    }

    /// The agent's resident memory.
    pub fn resident_mib(&self) -> Result<f64> {
        Ok(self.counter("status", "VmRSS")? / 1024.0)
    }

    /// The agent's resident memory that is not mapped from a file or from the kernel.
    pub fn anonymous_mib(&self) -> Result<f64> {
        Ok(self.counter("status", "RssAnon")? / 1024.0)
    }

    /// The agent's peak resident memory, which it reaches while reading the kernel's BTF.
    pub fn peak_mib(&self) -> Result<f64> {
        Ok(self.counter("status", "VmHWM")? / 1024.0)
    }

    /// How many read system calls the agent has made.
    pub fn read_calls(&self) -> Result<f64> {
        self.counter("io", "syscr")
    }

    /// The kernel memory of every BPF map that the agent's programs use.
    pub fn maps_mib(&self) -> Result<f64> {
        let programs = descriptors(self.process.pid(), "prog_id")?;
        let mut maps = std::collections::BTreeSet::new();
        for program in aya::programs::loaded_programs().flatten() {
            if programs.contains_key(&program.id().into()) {
                maps.extend(program.map_ids()?.unwrap_or_default());
            }
        }
        // A map's size shows only in `fdinfo`, and the agent keeps no descriptor for its memory-mapped maps.
        let _open = maps.iter().map(|&id| aya::maps::MapData::from_id(id)).collect::<Result<Vec<_>, _>>()?;
        let sizes = descriptors(agent_engine::ids::Pid(std::process::id()), "map_id")?;
        Ok(real(sizes.values().filter_map(|info| field(info, "memlock")).sum()) / f64::from(1 << 20))
    }

    /// The number in the field `name` of the agent's `/proc/PID/FILE`.
    fn counter(&self, file: &str, name: &str) -> Result<f64> {
        let text = fs::read_to_string(format!("/proc/{}/{file}", self.process.pid()))?;
        field(&text, name).map(real).with_context(|| format!("no {name}"))
    }
}

/// Finds the metrics address in the agent's log. The agent binds port 0, since a port chosen for it could be taken.
fn served_address(log: &str) -> Option<SocketAddr> {
    log.split_once(" serves http://")?.1.split_once("/metrics")?.0.parse().ok()
}
