//! Reads the journals for `report`.

use std::path::Path;

use agent_engine::report::{NodeReport, Scope};
use agent_engine::stalls::WatchRecord;
use agent_engine::status::Status;
use agent_engine::time::Timestamp;
use cli_common::input::InputError;
use cli_common::moment::Asked;

use crate::journal;

/// Builds the node's report from its journals. `status` and `unwritten` are from the running agent, if there is one.
pub(crate) fn read(
    state_dir: &Path,
    status: Option<&Status>,
    unwritten: Vec<WatchRecord>,
    asked: Asked,
    scope: Scope,
) -> anyhow::Result<NodeReport> {
    let advised = |error: InputError| {
        let advice = match &error {
            error if error.is_gone() => {
                "there is no journal, since no agent has run with this state directory; start one with `pinwarden run`, or name its directory with --state-dir"
            }
            error if error.is_permission_denied() => "only root may read the journal; try again with sudo",
            _ => return error,
        };
        InputError::invalid(&error.path, advice)
    };
    let now = Timestamp::now();
    let period = asked.when(now)?.period(now);
    let history = journal::read_since(state_dir, period.from).map_err(advised)?;
    let mut report =
        NodeReport::new(&history, &journal::stalls::read(state_dir, None, period, unwritten)?, period, status);
    report.limit_to(scope);
    Ok(report)
}
