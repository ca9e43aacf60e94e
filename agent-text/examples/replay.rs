//! Judges a snapshot and prints the node's status, as `pinwarden replay` does, on any machine that has Rust.

use std::error::Error;

use agent_engine::judge::Snapshot;

/// Judges a snapshot file, and prints its status.
fn main() -> Result<(), Box<dyn Error>> {
    let path = std::env::args().nth(1).ok_or("give a file that `pinwarden snapshot` saved")?;
    let json = std::fs::read_to_string(&path).map_err(|error| format!("{path}: {error}"))?;
    let snapshot = Snapshot::parse(&json).map_err(|error| format!("{path}: {error}"))?;
    println!("{}", agent_text::status_text(&snapshot.replay()));
    Ok(())
}
