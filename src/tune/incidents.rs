//! Finds a log's incidents: the stretches in which far more calls failed than usual. No breaker is involved, so the
//! result doesn't depend on the settings being judged.

use super::calls::LoggedCall;
use crate::policy::health::CallOutcome;

const CALLS_IN_A_SAMPLE: usize = 200;

/// Returns the share of calls that fail while nothing is wrong. It is the lower quartile over stretches of 200 calls,
/// so that incidents don't raise it.
fn usual_share(calls: &[LoggedCall]) -> f64 {
    let outcomes: Vec<_> = calls.iter().filter(|call| call.is_evidence()).map(|call| call.outcome).collect();
    let failures_in = |sample: &[CallOutcome]| sample.iter().filter(|&&call| call == CallOutcome::Failure).count();
    let mut failures: Vec<_> = outcomes.chunks_exact(CALLS_IN_A_SAMPLE).map(failures_in).collect();
    failures.sort_unstable();
    failures.get(failures.len() / 4).map_or(0.0, |&failures| failures as f64 / CALLS_IN_A_SAMPLE as f64)
}

/// Returns the calls of each incident, found by Page's CUSUM test. Each call adds to a score the logarithm of how much
/// likelier its outcome is in an incident than outside one.
pub fn find(calls: &[LoggedCall]) -> Vec<&[LoggedCall]> {
    // More than a quarter of calls failing is never taken as usual, even if the whole log is like that.
    let usual = usual_share(calls).clamp(0.005, 0.25);
    let troubled = usual.sqrt();
    let for_failure = (troubled / usual).ln();
    let for_success = ((1.0 - troubled) / (1.0 - usual)).ln();
    // A longer log holds more coincidences, so it needs a higher score.
    let convincing = ((calls.len() as f64).ln() + 2.0).max(12.0);

    let mut incidents = Vec::new();
    // A possible incident runs from `start` to `end`, which is where its score reached its `peak`.
    let (mut start, mut end, mut score, mut peak) = (0, 0, 0.0, 0.0);
    for (index, call) in calls.iter().enumerate() {
        score += match call.outcome {
            CallOutcome::Failure => for_failure,
            CallOutcome::Success => for_success,
            CallOutcome::Ignored | CallOutcome::Blocked => 0.0,
        };
        if score > peak {
            (peak, end) = (score, index + 1);
        }
        if score <= 0.0 || score < peak - convincing || index + 1 == calls.len() {
            if peak >= convincing {
                incidents.push(&calls[start..end]);
            }
            (start, score, peak) = (index + 1, 0.0, 0.0);
        }
    }
    incidents
}
