//! Pods' labels, and Kubernetes' syntax for selecting by them.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::pod::Pod;
use crate::text::Text;

/// The most bytes of labels that are journalled for a pod, so that its author cannot crowd out others' records.
const RECORD_LIMIT: usize = 1024;
const SELECTOR_LIMIT: usize = 4096;

pub type Labels = BTreeMap<Text, Text>;

/// The pod's labels, unless they are too large to journal.
pub(crate) fn to_record(pod: &Pod) -> Option<Labels> {
    let size: usize = pod.metadata.labels.iter().map(|(name, value)| name.raw().len() + value.raw().len()).sum();
    (size <= RECORD_LIMIT).then(|| pod.metadata.labels.clone())
}

/// A label selector, as `kubectl --selector` takes it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct LabelSelector(Vec<Requirement>);

#[derive(Clone, Debug, PartialEq, Eq)]
struct Requirement {
    key: String,
    /// `None` asks only whether the label exists.
    values: Option<Vec<String>>,
    is_negated: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("write a label selector of up to 4 KiB, such as app=du,tier!=test or 'team in (ran,core)'")]
pub struct LabelSelectorError;

impl LabelSelector {
    /// Whether `labels` satisfy every requirement of the selector.
    pub(crate) fn matches(&self, labels: &Labels) -> bool {
        self.0.iter().all(|Requirement { key, values, is_negated }| {
            let is_listed = |value: &Text| values.as_ref().is_none_or(|all| all.iter().any(|one| one == value.raw()));
            labels.get(key.as_str()).is_some_and(is_listed) != *is_negated
        })
    }
}

impl FromStr for LabelSelector {
    type Err = LabelSelectorError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut is_in_set = false;
        let separates = |letter| {
            is_in_set = letter == '(' || (is_in_set && letter != ')');
            letter == ',' && !is_in_set
        };
        let requirements = text.split(separates).map(|part| Requirement::parse(part.trim())).collect::<Option<_>>();
        requirements.filter(|_| text.len() <= SELECTOR_LIMIT).map(Self).ok_or(LabelSelectorError)
    }
}

impl Requirement {
    /// Parses one requirement of a label selector, such as `app=web`.
    fn parse(text: &str) -> Option<Self> {
        let in_set = |operator| {
            let (head, set) = text.strip_suffix(')')?.split_once('(')?;
            Some((head.trim_end().strip_suffix(operator)?, set.split(',').collect()))
        };
        let equal = |operator| text.split_once(operator).map(|(key, value)| (key, vec![value]));
        let (key, values, is_negated) = if let Some((key, values)) = in_set(" notin").or_else(|| equal("!=")) {
            (key, Some(values), true)
        } else if let Some((key, values)) = in_set(" in").or_else(|| equal("==")).or_else(|| equal("=")) {
            (key, Some(values), false)
        } else {
            (text.strip_prefix('!').unwrap_or(text), None, text.starts_with('!'))
        };
        let word = |word: &str| {
            let is_plain = word.trim().bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_./".contains(&byte));
            is_plain.then(|| word.trim().to_owned())
        };
        let values = match values {
            Some(values) => Some(values.into_iter().map(word).collect::<Option<_>>()?),
            None => None,
        };
        Some(Self { key: word(key).filter(|key| !key.is_empty())?, values, is_negated })
    }
}

impl fmt::Display for LabelSelector {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let written = self.0.iter().map(|Requirement { key, values, is_negated }| {
            let (bang, not) = if *is_negated { ("!", "not") } else { ("", "") };
            match values.as_deref() {
                None => format!("{bang}{key}"),
                Some([value]) => format!("{key}{bang}={value}"),
                Some(values) => format!("{key} {not}in ({})", values.join(",")),
            }
        });
        out.write_str(&written.collect::<Vec<_>>().join(","))
    }
}

impl From<LabelSelector> for String {
    fn from(selector: LabelSelector) -> Self {
        selector.to_string()
    }
}

impl TryFrom<String> for LabelSelector {
    type Error = LabelSelectorError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn selectors_match_as_kubernetes_has_it() {
        let labels = [("app".into(), "du".into()), ("a.io/tier".into(), "".into())].into();
        let matches = |text: &str| text.parse::<LabelSelector>().ok().map(|selector| selector.matches(&labels));
        for text in
            ["app=du", "app == du, a.io/tier", "team!=x", "app in (cu, du),!team", "team notin (x,y)", "a.io/tier="]
        {
            assert_eq!(matches(text), Some(true), "{text}");
        }
        assert_eq!(["app!=du", "team", "!app", "app notin (du)", "app=du,team=x"].map(matches), [Some(false); 5]);
        assert_eq!(["", "app=du,", "app in du", "a b", "=x", "app in (du"].map(matches), [None; 6]);
    }
}
