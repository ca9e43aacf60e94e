//! The operator's list of pods that are pinned or shared on purpose by something other than kubelet.

use std::collections::BTreeMap;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::ids::Namespace;
use crate::model::Subject;
use crate::pod::Pod;
use crate::text::Text;

/// One `--exempt` value: `NAMESPACE` or `NAMESPACE/label=value,…`.
///
/// The namespace is required because a pod chooses its own labels: by labels alone, any pod could exempt itself.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Selector {
    namespace: Namespace,
    labels: BTreeMap<Text, Text>,
}

#[derive(Debug, thiserror::Error)]
#[error("write NAMESPACE or NAMESPACE/label=value,...; a pod chooses its own labels, so the namespace is required")]
pub struct SelectorError;

impl FromStr for Selector {
    type Err = SelectorError;

    fn from_str(text: &str) -> Result<Self, SelectorError> {
        let (namespace, labels) = text.split_once('/').map_or((text, None), |(left, right)| (left, Some(right)));
        let namespace = namespace.trim();
        if namespace.is_empty() || !namespace.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-')) {
            return Err(SelectorError);
        }
        let plain = |word: &str| word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_./".contains(&byte));
        let label = |pair: &str| match pair.split_once('=').map(|(name, value)| (name.trim(), value.trim())) {
            Some((name, value)) if !name.is_empty() && plain(name) && plain(value) => Ok((name.into(), value.into())),
            _ => Err(SelectorError),
        };
        let labels = labels.into_iter().flat_map(|list| list.split(',')).map(label).collect::<Result<_, _>>()?;
        Ok(Self { namespace: namespace.into(), labels })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exemptions(pub Vec<Selector>);

impl Exemptions {
    /// Whether the container is exempt, or may be: labels cannot be checked without the pod.
    pub fn covers(&self, subject: &Subject, pod: Option<&Pod>) -> bool {
        self.matches(subject, pod).unwrap_or(true)
    }

    /// Whether a selector matches the container. `None` when that depends on labels that are not known.
    pub(super) fn matches(&self, subject: &Subject, pod: Option<&Pod>) -> Option<bool> {
        let mut answer = Some(false);
        for selector in self.0.iter().filter(|selector| selector.namespace == subject.namespace) {
            let has = |(name, value)| pod.is_some_and(|pod| pod.metadata.labels.get::<Text>(name) == Some(value));
            if selector.labels.iter().all(has) {
                return Some(true);
            }
            answer = pod.map(|_| false);
        }
        answer
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_selector_needs_a_namespace_and_plain_labels() {
        for text in ["", "app=du", "/app=du", "*/app=du", "example.io/pinned=yes", "ran/", "ran/du-7", "ran/app!=du"] {
            assert!(text.parse::<Selector>().is_err(), "{text}");
        }
    }

    #[test]
    fn labels_only_count_inside_the_namespace() {
        let exemptions = Exemptions(vec!["ran/example.io/pinned=nri".parse().unwrap(), "dra".parse().unwrap()]);
        let mut labelled = Pod::default();
        labelled.metadata.labels.insert("example.io/pinned".into(), "nri".into());
        for (namespace, pod, expected) in [
            ("ran", Some(&labelled), Some(true)),
            ("ran", Some(&Pod::default()), Some(false)),
            ("ran", None, None),
            ("tenant", Some(&labelled), Some(false)),
            ("dra", None, Some(true)),
        ] {
            let subject = Subject { namespace: namespace.into(), ..Subject::default() };
            assert_eq!(exemptions.matches(&subject, pod), expected, "{namespace}");
        }
    }
}
