//! Records which sources can be read, and logs each change once.

use std::fmt::Display;

use agent_engine::view::{NodeView, Source, SourceState};

/// Sets a source's state in the view, logging any change.
pub(super) fn set(view: &mut NodeView, source: Source, state: SourceState) {
    match (view.sources.get(&source), &state) {
        (Some(before), _) if *before == state => return,
        (_, SourceState::Down(reason)) => tracing::warn!("{source} is down: {reason}"),
        (Some(_), SourceState::Up) => tracing::info!("{source} is up"),
        (None, SourceState::Up) => {}
    }
    view.sources.insert(source, state);
}

/// Marks `source` up or down according to `result`, and returns the value.
pub(super) fn record<T>(view: &mut NodeView, source: Source, result: Result<T, impl Display>) -> Option<T> {
    set(
        view,
        source,
        result.as_ref().map_or_else(|error| SourceState::Down(error.to_string().into()), |_| SourceState::Up),
    );
    result.ok()
}
