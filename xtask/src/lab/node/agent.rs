//! Starts, stops and queries the agent in the guest.

use std::fs;
use std::time::Duration;

use agent_engine::status::{ContainerStatus, Finding, FindingKind, Status, Verdict};
use anyhow::{Context, Result, ensure};
use lab_guest::Operation;
use serde::de::DeserializeOwned;

use super::metrics::Metrics;
use super::{Lab, Output, kubelet};
use crate::host::guest::Guest;
use crate::host::process::last_lines;
use crate::host::vm::{AGENT_PORT, NODE_IP};
use crate::host::wait::{wait_for, wait_until_within};

const LOG: &str = "/var/log/pinwarden.log";
const SOCKET: &str = "/var/lib/pinwarden/agent.sock";
/// A script that lists each runnable or uninterruptible task, with its CPU and its kernel stack.
const WAITING_TASKS: &str = "ps -eLo tid=,psr=,s=,comm= | while read -r tid cpu state name; do case $state in [DR])
                             echo $tid $name $state on CPU $cpu; cat /proc/$tid/stack || true; esac; done";
const CREDENTIALS: &str = "PINWARDEN_KUBECONFIG=/etc/kubernetes/admin.kubeconfig";

impl Lab {
    /// Starts `pinwarden run FLAGS` and waits until it is ready. Unless the flags say otherwise it has the API
    /// server, and findings about events clear after 2 s.
    pub fn start_agent(&self, flags: &str) -> Result<()> {
        self.launch_agent(CREDENTIALS, flags)
    }

    /// Starts the agent with no access to the API server, and waits until it is ready.
    pub fn start_agent_without_api(&self, flags: &str) -> Result<()> {
        self.launch_agent("", flags)
    }

    /// Sends SIGTERM, and fails unless the agent exits cleanly.
    pub fn stop_agent(&self) -> Result<()> {
        let end = self.sh("systemctl stop pinwarden; systemctl show --value -p Result pinwarden")?;
        ensure!(end == "success", "after SIGTERM the agent ended with {end}");
        Ok(())
    }

    /// Kills the agent with SIGKILL.
    pub fn kill_agent(&self) -> Result<()> {
        self.sh("systemctl kill --signal=KILL pinwarden; systemctl stop pinwarden").map(drop)
    }

    pub fn agent_pid(&self) -> Result<u32> {
        let pid = self.sh("systemctl show --value -p MainPID pinwarden")?.parse()?;
        ensure!(pid != 0, "the agent is not running");
        Ok(pid)
    }

    /// The agent's log so far.
    pub fn agent_log(&self) -> Result<String> {
        self.read(LOG)
    }

    /// Runs `pinwarden ARGUMENTS` in the guest, with the API server's credentials.
    pub fn pinwarden(&self, arguments: &str) -> Result<Output> {
        self.try_sh(&format!("{CREDENTIALS} exec pinwarden {arguments}"))
    }

    /// Runs `pinwarden ARGUMENTS`, which must succeed, and parses its JSON output.
    pub fn pinwarden_json<T: DeserializeOwned>(&self, arguments: &str) -> Result<T> {
        let json = self.sh(&format!("{CREDENTIALS} exec pinwarden {arguments} --output json"))?;
        serde_json::from_str(&json).with_context(|| format!("`pinwarden {arguments}` printed {json}"))
    }

    /// Reads the status from the agent's socket. Polling with `pinwarden status` would slow the guest.
    pub fn status(&self) -> Result<Status> {
        let answer = self.file_request(Operation::Ask, SOCKET, b"GET /v1/status HTTP/1.0\r\n\r\n");
        let answer = String::from_utf8(answer.context("cannot ask the agent")?)?;
        let body = answer.split_once("\r\n\r\n").unwrap_or_default().1;
        serde_json::from_str(body).with_context(|| format!("the agent answered {answer}"))
    }

    /// The port on the host's loopback address that leads to port 9757 of the node.
    pub fn agent_port(&self) -> u16 {
        self.vm.agent_port
    }

    /// The body of a successful GET from the agent.
    pub fn http(&self, path: &str) -> Result<String> {
        let request = ureq::get(format!("http://127.0.0.1:{}{path}", self.agent_port()));
        // Pollers leave the guest's other CPUs little of the emulator's one thread.
        let timeout = Duration::from_secs(if self.guest == Guest::Realtime { 60 } else { 15 });
        let request = request.config().proxy(None).timeout_global(Some(timeout)).build();
        Ok(request.call().with_context(|| format!("GET {path}"))?.body_mut().read_to_string()?)
    }

    /// Scrapes the agent's metrics.
    pub fn metrics(&self) -> Result<Metrics> {
        self.http("/metrics").map(Metrics)
    }

    /// Waits until `pick` finds something in the agent's status.
    pub fn wait_for_status<T>(&self, what: &str, mut pick: impl FnMut(Status) -> Option<T>) -> Result<T> {
        wait_for(what, || Ok(pick(self.status()?)))
    }

    /// Waits for a judgement made after this call. Until then a status may predate the scenario's last step.
    pub fn wait_for_next_judgement(&self) -> Result<()> {
        let now: jiff::Timestamp = self.sh("date -u +%FT%T.%NZ")?.parse()?;
        self.wait_for_status("the agent has judged again", |status| (status.at > now).then_some(()))
    }

    /// Waits until the pod's container has `verdict`, and returns its status.
    pub fn wait_for_verdict(&self, pod: &str, verdict: Verdict) -> Result<ContainerStatus> {
        self.wait_for_status(&format!("{pod} is {verdict}"), |status| {
            status.containers.into_iter().find(|entry| entry.subject.pod.raw() == pod && entry.verdict == verdict)
        })
    }

    /// Waits for an active finding of `kind` on `pod`. For a finding about the node, pass `""`.
    pub fn wait_for_finding(&self, pod: &str, kind: FindingKind) -> Result<Finding> {
        self.wait_for_status(&format!("{pod:?} has the finding {kind}"), |status| {
            status.findings.into_iter().find(|finding| finding.subject.pod.raw() == pod && finding.kind == kind)
        })
    }

    /// Fails if the agent has raised a violation since it started, however briefly.
    pub fn ensure_no_violation(&self) -> Result<()> {
        self.ensure_no_violation_but(&[])
    }

    /// Fails if the agent has raised a violation since it started, other than of the `expected` kinds.
    pub fn ensure_no_violation_but(&self, expected: &[FindingKind]) -> Result<()> {
        const NAME: &str = "pinwarden_findings_total";
        let metrics = self.metrics()?;
        let violation = ("severity", "violation");
        let mut unexpected = metrics.sum(NAME, &[violation])?;
        for kind in expected {
            unexpected -= metrics.sum(NAME, &[violation, ("kind", kind.into())])?;
        }
        let raised: Vec<_> = metrics.series(NAME, &[violation]).filter(|line| !line.ends_with(" 0")).collect();
        ensure!(unexpected == 0.0, "the agent raised a false violation; expected {expected:?}:\n{}", raised.join("\n"));
        Ok(())
    }

    /// Copies the agent's log to the scenario's logs on the host.
    pub(in crate::lab) fn save_agent_log(&self) -> Result<()> {
        Ok(self.agent_log().map_or(Ok(()), |log| fs::write(self.logs.join("agent.log"), log + "\n"))?)
    }

    /// Saves logs and state for diagnosing a failure, and returns the part to print.
    pub(in crate::lab) fn save_evidence(&self) -> Result<String> {
        let text = |output: Output| output.stdout + &output.stderr;
        let status = text(self.pinwarden("status")?);
        let files = [
            ("status.txt", Ok(status.clone())),
            ("status.json", self.pinwarden("status --output json").map(text)),
            ("snapshot.json", self.pinwarden("snapshot").map(text)),
            ("cpu_manager_state", self.read(kubelet::CHECKPOINT)),
            ("kubelet.log", self.read(kubelet::LOG)),
            ("containerd.log", self.sh("tail -n 300 /var/log/containerd.log")),
            ("journal.log", self.sh("journalctl --lines=300 --output=short-precise")),
            ("containers.log", self.sh("tail -v -n 200 /var/log/containers/*")),
            ("waiting-tasks.txt", self.sh(WAITING_TASKS)),
            ("pods.json", self.kubectl(&["get", "pods", "--all-namespaces", "--output=json"])),
        ];
        for (name, contents) in files {
            fs::write(self.logs.join(name), contents.unwrap_or_else(|error| format!("{error:#}")))?;
        }
        let log = last_lines(&self.agent_log().unwrap_or_default(), 25);
        Ok(format!("--- the agent's log\n{log}\n--- its last status\n{}", status.trim_end()))
    }

    /// Starts the agent's unit with this environment and these flags, and waits until it is ready.
    fn launch_agent(&self, credentials: &str, flags: &str) -> Result<()> {
        let defaults = format!("PINWARDEN_LISTEN={NODE_IP}:{AGENT_PORT}\nPINWARDEN_CLEAR_AFTER=2s");
        self.write("/etc/lab/agent.env", format!("{credentials}\n{defaults}\nFLAGS={flags}\n"))?;
        self.sh("systemctl start pinwarden")?;
        let pid = self.agent_pid()?;
        // A long timeout: the agent shares one emulator thread with the runtime's clean-up of the last scenario.
        wait_until_within(Duration::from_mins(3), "the agent is ready", || {
            self.read(&format!("/proc/{pid}/comm")).context("the agent exited")?;
            Ok(self.http("/readyz").is_ok())
        })
    }
}
