//! Calls whose outcomes are known, and what a breaker's decisions about them cost.

use std::time::Duration;

use super::Moment;
use super::health::CallOutcome;

/// When a call arrives, and how it ends if it is let through.
#[derive(Clone, Copy, Debug)]
pub struct Fate {
    pub at: Moment,
    pub takes: Duration,
    pub outcome: CallOutcome,
    /// Whether the outcome is a guess, because the logged call was blocked or is replayed at another time.
    pub guessed: bool,
}

/// What a breaker's decisions cost, counted in calls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cost {
    /// The calls that were let through and failed.
    pub doomed: u64,
    /// The calls that would have succeeded, but were blocked or found the route full.
    pub refused: u64,
    /// The calls that were sent more than a quarter of a second late.
    pub delayed: u64,
    /// How many of the doomed calls have a guessed outcome.
    pub guessed_doomed: u64,
    /// How many of the refused calls have a guessed outcome.
    pub guessed_refused: u64,
    /// How often the circuit left the closed state.
    pub openings: u64,
}

impl Cost {
    /// Adds the cost of one call, which was either sent or refused.
    pub fn count(&mut self, call: Fate, was_sent: bool) {
        let is_doomed = was_sent && call.outcome == CallOutcome::Failure;
        let is_refused = !was_sent && call.outcome == CallOutcome::Success;
        self.doomed += u64::from(is_doomed);
        self.refused += u64::from(is_refused);
        self.guessed_doomed += u64::from(is_doomed && call.guessed);
        self.guessed_refused += u64::from(is_refused && call.guessed);
    }

    /// Combines several costs into one. Each count is `combine` applied to the sum of that count.
    pub fn combined(costs: &[Self], combine: impl Fn(u64) -> u64) -> Self {
        let of = |count: fn(&Self) -> u64| combine(costs.iter().map(count).sum());
        Self {
            doomed: of(|cost| cost.doomed),
            refused: of(|cost| cost.refused),
            delayed: of(|cost| cost.delayed),
            guessed_doomed: of(|cost| cost.guessed_doomed),
            guessed_refused: of(|cost| cost.guessed_refused),
            openings: of(|cost| cost.openings),
        }
    }
}
