//! `cargo xtask sandbox`: a node that stays up, with the chart installed and a pinned pod.
//!
//! A background process holds the node. It takes requests on a socket that only this user can reach.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::net::Shutdown;
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use agent_engine::status::Verdict;
use anyhow::{Context, Result, bail, ensure};
use setup::steps::{Plan, Step};

use super::build::Build;
use super::node::Output;
use super::scenarios::chart::release::Release;
use super::{Guest, Kubelet, Lab, Pod, runner};
use crate::host::wait::wait_until_within;
use crate::host::{cache, target_dir};

/// Relative to the sandbox's directory, since a socket's path must be short.
const SOCKET: &str = "control.sock";
const START_TIMEOUT: Duration = Duration::from_mins(15);
/// Above the emulator's own noise.
pub(super) const VALUES: &str = "stalls.threshold=100ms";

#[derive(clap::Args)]
pub struct Options {
    #[command(subcommand)]
    action: Option<Action>,
    #[command(flatten)]
    build: Build,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Runs a shell command on the node, as root
    Run {
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<String>,
    },
    /// Stops the node
    Stop,
    #[command(hide = true)]
    Serve,
}

impl Options {
    /// Runs `cargo xtask sandbox`.
    pub(super) fn run(self) -> Result<()> {
        let dir = target_dir().join("sandbox");
        if self.action.is_none() {
            self.build.run(Plan::Sandbox)?;
        }
        DirBuilder::new().recursive(true).mode(0o700).create(&dir)?;
        let shown = dir.strip_prefix(std::env::current_dir()?).unwrap_or(&dir).to_owned();
        std::env::set_current_dir(&dir)?;
        match self.action {
            None => start(&shown),
            Some(Action::Serve) => serve(&dir),
            Some(Action::Stop) => request(None).map(|_| println!("The sandbox has stopped.")),
            Some(Action::Run { command }) => {
                let Output { code, stdout, stderr } = request(Some(&command.join(" ")))?;
                print!("{stdout}");
                eprint!("{stderr}");
                std::process::exit(code.into())
            }
        }
    }
}

/// Starts the background process unless it runs, waits for its node, and prints how to use that.
fn start(dir: &Path) -> Result<()> {
    if request(Some("true")).is_err() {
        Plan::Sandbox.announce(Step::Boot);
        let (log, mut server) = (File::create("log")?, Command::new(std::env::current_exe()?));
        server.args(["sandbox", "serve"]).stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
        let mut server = server.process_group(0).spawn()?;
        wait_until_within(START_TIMEOUT, "the sandbox is up", || {
            if server.try_wait()?.is_some() {
                bail!("the sandbox did not start:\n{}", fs::read_to_string("log")?);
            }
            Ok(request(Some("true")).is_ok())
        })?;
    }
    println!(
        "
The node is up, with the chart installed and the pod radio pinned to two CPUs. It listens on loopback only.

Use kubectl and the plugin:  . {}/env
                             kubectl pinwarden status --node node1
Break the promise:           cargo xtask sandbox run widen-cpuset
Ask what happened:           kubectl pinwarden explain radio
Mend it:                     cargo xtask sandbox run restore-cpuset
Stall the pod for 1 s:       cargo xtask sandbox run hog-cpu
Stop:                        cargo xtask sandbox stop",
        dir.display()
    );
    Ok(())
}

/// Sends the background process a script to run on the node. `None` stops it.
fn request(script: Option<&str>) -> Result<Output> {
    let mut stream =
        UnixStream::connect(SOCKET).context("no sandbox is running; start one with `cargo xtask sandbox`")?;
    serde_json::to_writer(&stream, &script)?;
    stream.flush().and_then(|()| stream.shutdown(Shutdown::Write))?;
    let (code, stdout, stderr) = serde_json::from_str(&io::read_to_string(stream)?)?;
    Ok(Output { code, stdout, stderr })
}

/// The sandbox's background process: boots the node, installs the chart, and runs scripts on request.
fn serve(dir: &Path) -> Result<()> {
    let lock = File::create("lock")?;
    ensure!(lock.try_lock().is_ok(), "another sandbox is starting");
    let lab = runner::boot(Guest::Default, Kubelet::STATIC.reachable(), &runner::new_log_dir()?)?;
    let release = Release::install(&lab, VALUES)?;
    run_radio(&lab)?;
    write_environment(&lab, dir)?;
    if Path::new(SOCKET).exists() {
        fs::remove_file(SOCKET)?;
    }
    let listener = UnixListener::bind(SOCKET)?;
    let stopper = loop {
        let stream = listener.accept()?.0;
        let Ok(script) = serde_json::from_reader::<_, Option<String>>(&stream) else { continue };
        let Some(script) = script else { break stream };
        let failed = |error| Output { code: 1, stdout: String::new(), stderr: format!("{error:#}\n") };
        let Output { code, stdout, stderr } = lab.try_sh(&script).unwrap_or_else(failed);
        // A client that was interrupted is no reason to stop the node.
        let _ = serde_json::to_writer(stream, &(code, stdout, stderr));
    };
    drop(release);
    drop(lab);
    [SOCKET, "env"].into_iter().try_for_each(fs::remove_file)?;
    Ok(serde_json::to_writer(stopper, &(0, "", ""))?)
}

/// Starts the pinned pod, and installs the scripts that disturb it.
pub(super) fn run_radio(lab: &Lab) -> Result<()> {
    let radio = lab.run(&Pod::exclusive("radio", 2, "--threads 1 --spread --name poller"))?;
    let (cpuset, cpus) = (radio.file("cpuset.cpus"), &radio.cpus);
    lab.write("/usr/local/bin/tune-cpus", format!("#!/bin/sh\necho $1 > {cpuset}\n"))?;
    let tune = "systemd-run --quiet --wait --collect --unit=tuning tune-cpus";
    let hog = format!("chrt -f 1 lab-guest work --threads 1 --pin {} --seconds 1 --name backup", radio.cpu()?);
    for (name, script) in [
        ("widen-cpuset", format!("{tune} 0-11; sleep 2; echo \"A tuning script has let radio run on every CPU.\"")),
        ("restore-cpuset", format!("echo {cpus} > {cpuset}; sleep 2; echo \"radio is back on CPUs {cpus}.\"")),
        ("hog-cpu", format!("systemd-run --quiet --wait --collect --unit=backup {hog}; sleep 3")),
    ] {
        lab.write(&format!("/usr/local/bin/{name}"), format!("#!/bin/sh -e\n{script}\n"))?;
    }
    lab.sh("cd /usr/local/bin; chmod +x tune-cpus widen-cpuset restore-cpuset hog-cpu")?;
    lab.wait_for_verdict("radio", Verdict::Held).map(drop)
}

/// Writes `env`, which points a shell at this cluster and puts kubectl, helm and the plugin on its path.
fn write_environment(lab: &Lab, dir: &Path) -> Result<()> {
    let (bin, tools) = (dir.join("bin"), cache::kubernetes()?.join("bin"));
    if bin.exists() {
        fs::remove_dir_all(&bin)?;
    }
    fs::create_dir(&bin)?;
    for (from, name) in [(&tools, "kubectl"), (&tools, "helm"), (&target_dir().join("debug"), "kubectl-pinwarden")] {
        symlink(from.join(name), bin.join(name))?;
    }
    let quoted = |path: PathBuf| format!("'{}'", path.display().to_string().replace('\'', r"'\''"));
    Ok(fs::write("env", format!("export KUBECONFIG={} PATH={}:\"$PATH\"\n", quoted(lab.kubeconfig()), quoted(bin)))?)
}
