//! Loopback ports for servers that must be told their port before they start.

use std::net::{Ipv4Addr, TcpListener};
use std::ops::Range;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result};

/// Below the kernel's ephemeral ports, any of which it may give to another socket before the server binds.
const PORTS: Range<u16> = 20_000..30_000;

/// The index of the next port to try. It starts at random, so that two labs on one machine rarely collide.
static NEXT: LazyLock<AtomicUsize> = LazyLock::new(|| fastrand::usize(..PORTS.len()).into());

/// Finds a port that is free now. No port is returned twice until the whole range has been tried.
pub fn free_port() -> Result<u16> {
    PORTS
        .filter_map(|_| PORTS.clone().nth(NEXT.fetch_add(1, Ordering::Relaxed) % PORTS.len()))
        .find(|&port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok())
        .with_context(|| format!("no loopback port in {PORTS:?} is free"))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn ports_that_nobody_has_bound_yet_are_not_given_twice() {
        let ports: BTreeSet<_> = (0..1000).map(|_| free_port().unwrap()).collect();
        assert_eq!(ports.len(), 1000);
    }
}
