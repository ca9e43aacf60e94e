//! What the operator can tune in the judge.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::Exemptions;
use crate::kubelet::config::KubeletConfig;
use crate::stalls::StallSettings;
use crate::text::Text;
use crate::time::Duration;
use crate::view::NodeView;

/// Allows for the length of a reconcile pass and for the lag of a container's status.
const SETTLE_MARGIN: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
    /// The settle window. `None` derives it from kubelet's reconcile period.
    pub settle: Option<Duration>,
    /// How long a finding about an event stays after the last occurrence.
    pub clear_after: Duration,
    /// The noise budget of pods that set none themselves.
    pub noise_budget: Option<Share>,
    pub exemptions: Exemptions,
    pub stalls: StallSettings,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            settle: None,
            clear_after: Duration::from_secs(30),
            noise_budget: None,
            exemptions: Exemptions::default(),
            stalls: StallSettings::default(),
        }
    }
}

impl Settings {
    /// How long the node may take to follow a change of promise.
    pub fn settle_window(&self, view: &NodeView) -> Duration {
        self.settle.unwrap_or_else(|| {
            let default = || KubeletConfig::default().reconcile_period;
            let period = view.kubelet.as_ref().map_or_else(default, |kubelet| kubelet.reconcile_period);
            period.saturating_mul(2).saturating_add(SETTLE_MARGIN)
        })
    }
}

/// A share of one CPU's time, written as a percentage.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Share {
    percent: f64,
}

#[derive(Debug, thiserror::Error)]
#[error("\"{0}\" is not a percentage from 0% to 100%, such as 0.1%")]
pub struct ShareError(Text);

impl Share {
    /// This percentage of `span`.
    pub(crate) fn of(self, span: Duration) -> Duration {
        span.mul_f64(self.percent / 100.0)
    }
}

impl FromStr for Share {
    type Err = ShareError;

    fn from_str(text: &str) -> Result<Self, ShareError> {
        let percent = text.trim().strip_suffix('%').and_then(|number| number.trim().parse::<f64>().ok());
        let percent = percent.filter(|percent| percent.is_sign_positive() && *percent <= 100.0);
        percent.map(|percent| Self { percent }).ok_or_else(|| ShareError(Text::excerpt(text)))
    }
}

impl fmt::Display for Share {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}%", self.percent)
    }
}

impl TryFrom<String> for Share {
    type Error = ShareError;

    fn try_from(text: String) -> Result<Self, ShareError> {
        text.parse()
    }
}

impl From<Share> for String {
    fn from(share: Share) -> Self {
        share.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_share_is_a_percentage_in_range() {
        assert_eq!(" 0.1 %".parse::<Share>().unwrap().of(Duration::from_secs(10)), Duration::from_millis(10));
        for text in ["0.1", "-1%", "-0%", "101%", "NaN%", "inf%", "%", ""] {
            assert!(text.parse::<Share>().is_err(), "{text}");
        }
    }
}
