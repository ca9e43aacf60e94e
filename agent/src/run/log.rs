//! One log line for each incident and advisory. A fault that comes and goes is one incident, so it cannot flood the log.

use agent_engine::alloc::Agreement;
use agent_engine::status::{Change, Finding, FindingKind, Severity, Status};

use crate::metrics::PredictionResult;

/// Logs each change in a judgement.
pub(super) fn changes(changes: &[Change]) {
    for change in changes {
        match change {
            Change::IncidentOpened(incident) => {
                for finding in &incident.findings {
                    tracing::warn!("incident {} opened: {}", incident.id.0, describe(finding));
                }
            }
            Change::IncidentGrew(incident) => {
                if let Some(newest) = incident.findings.iter().max_by_key(|finding| finding.since) {
                    tracing::warn!("incident {} grew: {}", incident.id.0, describe(newest));
                }
            }
            Change::IncidentClosed(incident) => tracing::info!("incident {} closed", incident.id.0),
            Change::FindingOpened(finding)
                if finding.severity == Severity::Advisory && finding.kind != FindingKind::Noise =>
            {
                tracing::info!("{}", describe(finding));
            }
            Change::FindingOpened(finding) => tracing::debug!("opened: {}", describe(finding)),
            Change::FindingClosed(finding) => tracing::debug!("cleared: {} for {}", finding.kind, finding.subject),
            Change::BadAnnotation { pod, problem } => tracing::warn!("pod {}/{}: {problem}", pod.namespace, pod.pod),
            Change::ResizeReached { subject, stage, .. } => tracing::info!("resize of {subject}: {stage}"),
        }
    }
}

/// Logs when the agent stops being able to verify promises, and when it recovers.
pub(super) fn blindness(before: Option<&Status>, status: &Status) {
    let was_blind = before.is_some_and(|before| !before.blind.is_empty());
    match status.blind.first() {
        Some(reason) if !was_blind => tracing::warn!("no promise can be verified: {reason}"),
        None if was_blind => tracing::info!("promises can be verified again"),
        _ => {}
    }
}

/// Logs a mismatched or skipped prediction of kubelet's admission, and returns the result for the metrics.
pub(super) fn prediction(agreement: &Agreement) -> PredictionResult {
    match agreement {
        Agreement::Agreed => PredictionResult::Agreed,
        Agreement::Disagreed { pod, detail } => {
            tracing::warn!("kubelet's admission of pod {pod} was not as predicted: {detail}");
            PredictionResult::Disagreed
        }
        Agreement::NotComparable(why) => {
            tracing::debug!("an admission cannot be compared with a prediction: {why}");
            PredictionResult::Skipped
        }
    }
}

/// Formats a finding for the log.
fn describe(finding: &Finding) -> String {
    let cause = finding.cause.as_ref().map(|cause| format!("; by {cause}")).unwrap_or_default();
    format!("{} for {}: {}{cause}", finding.kind, finding.subject, finding.message)
}
