//! Finds the stretches of a log in which far more calls failed than usually do. No breaker has a say in this.

use super::calls::Call;
use crate::policy::health::CallOutcome;

const CALLS_IN_A_SAMPLE: usize = 200;

/// The share of calls that fail while nothing is wrong: that of a good stretch, so that incidents don't raise it.
pub fn usual_share(calls: &[Call]) -> f64 {
    let failed: Vec<bool> =
        calls.iter().filter(|call| call.is_evidence()).map(|call| call.outcome == CallOutcome::Failure).collect();
    let mut failures: Vec<usize> =
        failed.chunks_exact(CALLS_IN_A_SAMPLE).map(|sample| sample.iter().filter(|&&failed| failed).count()).collect();
    failures.sort_unstable();
    failures.get(failures.len() / 4).map_or(0.0, |&failures| failures as f64 / CALLS_IN_A_SAMPLE as f64)
}

/// Page's CUSUM test: each call adds the log of how much likelier it is in an incident than outside one.
pub fn find(calls: &[Call]) -> Vec<&[Call]> {
    // Past a quarter, failing is an incident even if the log shows nothing else.
    let usual = usual_share(calls).clamp(0.005, 0.25);
    let troubled = usual.sqrt();
    let (for_failure, for_success) = ((troubled / usual).ln(), ((1.0 - troubled) / (1.0 - usual)).ln());
    // A longer log holds more coincidences.
    let convincing = ((calls.len() as f64).ln() + 2.0).max(12.0);

    let (mut incidents, mut start, mut end, mut score, mut peak) = (Vec::new(), 0, 0, 0.0, 0.0);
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
