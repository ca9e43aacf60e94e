//! The records of allocators other than kubelet and `manage`. Each has a parser here that makes a [`Record`].
//!
//! These files can hold containers' environment variables, so only the needed fields are decoded, and an error gives a
//! position and never quotes the content.

pub mod dra;
pub mod nri;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde_json::error::Category;

use crate::cpuset::CpuSet;
use crate::ids::ContainerKey;
pub(crate) use crate::model::Terms;
use crate::model::{Assignments, Authority};
use crate::text::Text;
use crate::time::Timestamp;

/// What one allocator has promised.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Record {
    pub promises: BTreeMap<ContainerKey, (CpuSet, Terms)>,
    /// Whether the record is known to be up to date with the running containers.
    pub is_current: bool,
    pub modified: Timestamp,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RecordError {
    #[error("it is {what}, at line {line}, column {column}")]
    Damaged { what: &'static str, line: usize, column: usize },
    #[error("{0}")]
    NotUnderstood(Text),
}

/// Parses JSON, with an error that gives the position and never the content.
fn decode<T: DeserializeOwned>(json: &str) -> Result<T, RecordError> {
    serde_json::from_str(json).map_err(|error| {
        let what = match error.classify() {
            Category::Eof => "cut short",
            Category::Data => "not in the form that is known",
            Category::Syntax | Category::Io => "not JSON",
        };
        RecordError::Damaged { what, line: error.line(), column: error.column() }
    })
}

/// All the promises on a node. `own` is the authority and the assignments of kubelet or `manage`, if either assigns CPUs.
pub fn merge<'a>(
    own: Option<(Authority, &Assignments)>,
    records: impl IntoIterator<Item = &'a Record>,
    online: &CpuSet,
) -> Assignments {
    let mut all = own.map(|(_, assignments)| assignments.clone()).unwrap_or_default();
    for record in records {
        all.modified = all.modified.max(record.modified);
        for (key, (cpus, terms)) in &record.promises {
            let entries = all.containers.entry(key.pod.clone()).or_default();
            let entry = entries.entry(key.container.clone()).or_default();
            let first = all.terms.get(key).map(|terms| terms.authority).or(own.map(|(authority, _)| authority));
            let rival = first.zip(Some(&entry.cpus & cpus).filter(|both| !both.is_empty()));
            let is_complete = terms.is_complete && entry.cpus.is_empty();
            entry.cpus = &entry.cpus | cpus;
            all.terms.insert(key.clone(), Terms { is_complete, rival, ..terms.clone() });
        }
    }
    // Kubelet and `manage` keep their own shared pool, even if other allocators have promised CPUs from it.
    if own.is_none() {
        (all.shared, all.pool_is_loose) = (online - &all.assigned(), true);
    }
    all
}
