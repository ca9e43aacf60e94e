//! A real Kubernetes node in QEMU.

#[derive(clap::Subcommand)]
pub enum Task {}

impl Task {
    pub fn run(self) -> anyhow::Result<()> {
        match self {}
    }
}
