//! `cargo xtask`: set-up, the lab, tests, benchmarks and packaging. The `setup` crate builds and starts this.

mod bench;
mod dist;
mod fuzz;
mod lab;
mod vectors;

use clap::Parser;

#[derive(Parser)]
#[command(name = "cargo xtask")]
enum Task {
    #[command(flatten)]
    Lab(lab::Task),
    #[command(flatten)]
    Vectors(vectors::Task),
    #[command(flatten)]
    Dist(dist::Task),
    #[command(flatten)]
    Bench(bench::Task),
    #[command(flatten)]
    Fuzz(fuzz::Task),
}

fn main() -> anyhow::Result<()> {
    match Task::parse() {
        Task::Lab(task) => task.run(),
        Task::Vectors(task) => task.run(),
        Task::Dist(task) => task.run(),
        Task::Bench(task) => task.run(),
        Task::Fuzz(task) => task.run(),
    }
}
