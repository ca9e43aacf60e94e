//! Times the commands of `pinwarden`.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Result, ensure};

use crate::agent::Agent;
use crate::node::SimulatedNode;
use crate::report::{Report, in_turns};

/// Times each command beside a running agent, on a small simulated node and a large one.
pub fn each(binary: &Path, report: &mut Report) -> Result<()> {
    const ROUNDS: usize = 7;
    for (size, pods, cpus) in [("small", 30, 16), ("large", 1500, 768)] {
        let node = SimulatedNode::new(binary, pods, cpus)?.node;
        let agent = Agent::start(&node)?;
        let (state, snapshot) = (agent.state_dir(), node.path("snapshot.json"));
        let (state, snapshot) = (format!("--state-dir={}", state.display()), snapshot.to_string_lossy());
        let checkpoint = node.path("kubelet/cpu_manager_state");
        let doctor: Vec<&str> = ["doctor", &state].into_iter().chain(node.flags.iter().map(String::as_str)).collect();
        for words in [
            &["status", &state][..],
            &["explain", "bench/pod-0", &state],
            &["stalls", "bench/pod-0", &state],
            &["report", &state],
            &["plan", "bench/pod-0", "--cpus=4", &state],
            &doctor,
            &["snapshot", &snapshot, &state],
            &["replay", &snapshot],
            &["simulate", &snapshot],
            &["checkpoint", &checkpoint.to_string_lossy()],
        ] {
            let [times] = in_turns(ROUNDS, [&|| millis(binary, words, 0)])?;
            report.add(&format!("{size}_{}_ms", words[0]), &times);
        }
        drop(agent);
        let [times] = in_turns(ROUNDS, [&|| release(binary, SimulatedNode::new(binary, pods, cpus)?)])?;
        report.add(&format!("{size}_release_ms"), &times);
    }
    Ok(())
}

/// Times `release` on a node that `manage` has left, with the store that it had.
fn release(binary: &Path, mut simulated: SimulatedNode) -> Result<f64> {
    simulated.hand_to_manage()?;
    let (node, state) = (&simulated.node, simulated.node.path("state"));
    node.write_store(&state)?;
    let flags = node.flags.iter().filter(|flag| !flag.starts_with("--mode=") && !flag.starts_with("--nri-socket="));
    let state = format!("--state-dir={}", state.display());
    millis(binary, &["release", &state].into_iter().chain(flags.map(String::as_str)).collect::<Vec<_>>(), 0)
}

/// Runs `binary` and returns the elapsed milliseconds. Fails unless it exits with `status`.
pub fn millis(binary: &Path, arguments: &[&str], status: i32) -> Result<f64> {
    let start = Instant::now();
    let output = Command::new(binary).args(arguments).stdout(Stdio::null()).output()?;
    let millis = 1e3 * start.elapsed().as_secs_f64();
    ensure!(output.status.code() == Some(status), "{arguments:?}: {output:?}");
    Ok(millis)
}
