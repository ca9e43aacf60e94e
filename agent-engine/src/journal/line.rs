//! A record as a line of the journal: with its clock, and with whatever a newer pinwarden had put in it.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use strum::VariantNames;

use super::clock::ClockSetting;
use super::record::{Record, VERSION};
use super::sealed::{self, SealError};

#[derive(Serialize, Deserialize)]
pub(super) struct Line<R = Record> {
    #[serde(flatten)]
    pub record: R,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub clock: Option<ClockSetting>,
}

impl<R: Serialize> Line<R> {
    pub(super) fn sealed(&self) -> String {
        sealed::seal(VERSION, self)
    }
}

impl Line {
    pub(super) fn parse(bytes: &[u8]) -> Result<Self, SealError> {
        sealed::unseal(VERSION, bytes).map_err(|error| match &error {
            SealError::Shape(why) if why.raw().starts_with("unknown variant") || is_of_new_kind(bytes) => {
                SealError::Newer(VERSION)
            }
            _ => error,
        })
    }
}

fn is_of_new_kind(bytes: &[u8]) -> bool {
    sealed::unseal::<Value>(VERSION, bytes)
        .is_ok_and(|line| Record::VARIANTS.iter().all(|kind| line.get(kind).is_none()))
}

/// An open span or incident that holds fields or names which this version does not know.
#[derive(Debug)]
pub(super) struct Original {
    written: Value,
    understood: Value,
}

impl Original {
    /// `None` if the whole record is understood.
    pub(super) fn of(bytes: &[u8]) -> Option<Self> {
        let mut understood = json!(Record::parse(bytes).ok()?);
        let (kind, understood) = understood.as_object_mut()?.iter_mut().next()?;
        let written = sealed::unseal::<Value>(VERSION, bytes).ok()?.get_mut(kind)?.take();
        (written != *understood).then(|| Self { written, understood: understood.take() })
    }

    /// A later state of the record, with all that was not understood put back.
    pub(super) fn restore(&self, record: &Record) -> Value {
        let mut line = json!(record);
        for body in line.as_object_mut().into_iter().flat_map(|line| line.values_mut()) {
            if let Some(promise) = body.get_mut("promise") {
                restore(promise, &self.understood["promise"], &self.written["promise"]);
            }
            let mut originals: Vec<_> = findings(&self.understood).iter().zip(findings(&self.written)).collect();
            for finding in body.get_mut("findings").and_then(Value::as_array_mut).into_iter().flatten() {
                if let Some(index) = originals.iter().position(|(understood, _)| is_same_finding(understood, finding)) {
                    let (understood, written) = originals.remove(index);
                    restore(finding, understood, written);
                }
            }
            restore(body, &self.understood, &self.written);
        }
        line
    }
}

fn findings(incident: &Value) -> &[Value] {
    incident["findings"].as_array().map_or(&[], Vec::as_slice)
}

/// A container can have several findings of the kind `other`, whose messages never change here.
fn is_same_finding(left: &Value, right: &Value) -> bool {
    ["kind", "severity", "pod_uid", "container"].iter().all(|key| left[key] == right[key])
        && (left["kind"] != "other" || left["message"] == right["message"])
}

/// Each field that has not changed since it was read goes back to how it was written.
fn restore(object: &mut Value, understood: &Value, written: &Value) {
    let (Some(object), Some(written)) = (object.as_object_mut(), written.as_object()) else { return };
    for (key, value) in written {
        if object.get(key) == understood.get(key) {
            object.insert(key.clone(), value.clone());
        }
    }
}
