//! `cargo xtask`: set-up, the lab, tests, benchmarks and packaging. The `setup` crate builds and starts this.

mod bench;
mod dist;
mod fuzz;
mod host;
mod lab;
mod vectors;

use clap::Parser;

#[derive(Parser)]
#[command(name = "cargo xtask")]
enum Subcommand {
    #[command(flatten)]
    Lab(lab::Subcommand),
    #[command(flatten)]
    Vectors(vectors::Subcommand),
    #[command(flatten)]
    Dist(dist::Subcommand),
    #[command(flatten)]
    Bench(bench::Subcommand),
    #[command(flatten)]
    Fuzz(fuzz::Subcommand),
}

/// Runs one command of `cargo xtask`.
fn main() -> anyhow::Result<()> {
    match Subcommand::parse() {
        Subcommand::Lab(task) => task.run(),
        Subcommand::Vectors(task) => task.run(),
        Subcommand::Dist(task) => task.run(),
        Subcommand::Bench(task) => task.run(),
        Subcommand::Fuzz(task) => task.run(),
    }
}
