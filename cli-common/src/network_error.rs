//! Turns a network library's error into one line.

use std::error::Error;

/// Formats the API server's own message, or else the error with its root cause, which network libraries nest deeply.
pub fn describe(error: &(dyn Error + 'static)) -> String {
    if let Some(kube::Error::Api(status)) = error.downcast_ref() {
        return format!("{} ({})", status.message, status.code);
    }
    let outer = error.to_string();
    let root = std::iter::successors(Some(error), |&error| error.source()).last().map(ToString::to_string);
    match root.filter(|root| !outer.contains(root)) {
        Some(root) => format!("{outer}: {root}"),
        None => outer,
    }
}
