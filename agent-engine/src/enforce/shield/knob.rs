//! The parts of the shield, and the settings that each narrows.

use std::fmt;

use serde::{Deserialize, Serialize};
use strum::{Display, EnumIter, EnumString};

use crate::text::Text;

/// A value of `--shield`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumIter, EnumString)]
#[strum(serialize_all = "snake_case")]
pub enum ShieldPart {
    Host,
    Workqueues,
    Irqs,
}

/// A host setting that limits the CPUs used by services, workqueues or interrupts.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Knob {
    /// A systemd unit's `AllowedCPUs`.
    Unit(Text),
    Workqueues,
    /// The CPUs that irqbalance has not banned.
    Irqbalance,
    /// The affinity of interrupts that are set up later.
    NewIrqs,
    Irq(u32),
}

impl fmt::Display for Knob {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unit(name) => name.fmt(out),
            Self::Workqueues => out.pad("unbound workqueues"),
            Self::Irqbalance => out.pad("irqbalance"),
            Self::NewIrqs => out.pad("new interrupts"),
            Self::Irq(line) => write!(out, "interrupt {line}"),
        }
    }
}

impl Knob {
    /// The `--shield` value that covers this setting.
    pub fn part(&self) -> ShieldPart {
        match self {
            Self::Unit(_) => ShieldPart::Host,
            Self::Workqueues => ShieldPart::Workqueues,
            Self::Irqbalance | Self::NewIrqs | Self::Irq(_) => ShieldPart::Irqs,
        }
    }
}
