//! `cargo xtask picture`: the README's picture of the report, from a real run.

use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use anyhow::Result;

use super::scenarios::chart::release::Release;
use super::{Guest, Kubelet, Pod, runner, sandbox};
use crate::host::process::{output, tool};
use crate::host::setup::programs;
use crate::host::workspace;

const PAUSE: Duration = Duration::from_secs(12);

/// Breaks and stalls one of two pinned pods, and takes a screenshot of the node's report.
pub(super) fn take() -> Result<()> {
    programs(&[("chromium", "chromium")])?;
    let logs = runner::new_log_dir()?;
    let lab = runner::boot(Guest::Default, Kubelet::STATIC, &logs)?;
    let _release = Release::install(&lab, sandbox::VALUES)?;
    lab.run(&Pod::exclusive("gateway", 4, ""))?;
    sandbox::run_radio(&lab)?;
    for script in ["true", "widen-cpuset; sleep 4; restore-cpuset", "hog-cpu"] {
        lab.sh(script)?;
        std::thread::sleep(PAUSE);
    }
    let (page, picture) = (logs.join("report.html"), workspace().join("docs/report.png"));
    std::fs::write(&page, lab.pinwarden("report --output html")?.stdout)?;
    let mut chromium = tool("chromium")?;
    chromium.args(
        "--headless --disable-gpu --disable-background-networking --hide-scrollbars --window-size=1100,860".split(' '),
    );
    // Chromium does not start as root with its sandbox.
    chromium.args((logs.metadata()?.uid() == 0).then_some("--no-sandbox"));
    let profile = format!("--user-data-dir={}", logs.join("chromium").display());
    output(chromium.arg(profile).arg(format!("--screenshot={}", picture.display())).arg(page))?;
    println!("Wrote {}", picture.display());
    Ok(())
}
