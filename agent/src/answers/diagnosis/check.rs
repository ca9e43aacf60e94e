//! What one of `doctor`'s checks found.

use std::fmt::Display;

use agent_engine::text::Text;
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub(crate) enum Health {
    Ok,
    /// Promises can be verified, with less detail or fewer findings.
    Warning,
    /// Promises cannot be verified, or the mode cannot work.
    Failed,
}

#[derive(Debug, Serialize)]
pub(crate) struct Check {
    pub name: &'static str,
    pub result: Health,
    /// What was found, or what is wrong and how to mend it.
    pub detail: Text,
    /// What is lost while the problem lasts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub consequence: Option<&'static str>,
}

impl Check {
    /// Makes a check from an outcome. `otherwise` is the health and the consequence if that is an error.
    pub(crate) fn new(
        name: &'static str,
        outcome: Result<impl Display, impl Display>,
        otherwise: (Health, &'static str),
    ) -> Self {
        match outcome {
            Ok(found) => Self { name, result: Health::Ok, detail: found.to_string().into(), consequence: None },
            Err(error) => {
                Self { name, result: otherwise.0, detail: error.to_string().into(), consequence: Some(otherwise.1) }
            }
        }
    }
}
