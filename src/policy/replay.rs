//! Plays calls whose outcomes are known through a breaker on a virtual clock, and counts what its decisions cost.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Moment;
use super::breaker::{Breaker, CallIdentity, CircuitPermit, State};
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

/// A breaker of any design, so that benchmarks can compare other designs with breakerd's on the same calls.
pub trait AnyBreaker {
    type CircuitPermit;

    fn admit(&mut self, now: Moment) -> Option<Self::CircuitPermit>;
    fn finish(&mut self, permit: Self::CircuitPermit, outcome: CallOutcome, now: Moment);
    /// Returns how often the circuit has opened since this method was last called.
    fn take_openings(&mut self) -> u64;
}

impl AnyBreaker for Breaker {
    type CircuitPermit = CircuitPermit;

    fn admit(&mut self, now: Moment) -> Option<CircuitPermit> {
        self.arrive(&CallIdentity::default(), now).and_then(|()| Self::admit(self, CallIdentity::default(), now)).ok()
    }

    fn finish(&mut self, permit: CircuitPermit, outcome: CallOutcome, now: Moment) {
        Self::finish(self, permit, outcome, now);
    }

    fn take_openings(&mut self) -> u64 {
        self.take_changes().iter().filter(|change| change.from == State::Closed).count() as u64
    }
}

/// Plays `calls`, which must be in order of time, through one breaker. No call waits and no limit applies: use
/// [`super::simulation`] for those.
pub fn replay<J: AnyBreaker>(mut breaker: J, calls: impl IntoIterator<Item = Fate>) -> Cost {
    let mut cost = Cost::default();
    let mut in_flight = BTreeMap::new();
    for (index, call) in calls.into_iter().enumerate() {
        while let Some(earliest) = in_flight.first_entry().filter(|entry| *entry.key() <= (call.at, index)) {
            let ((ends, _), (permit, outcome)) = earliest.remove_entry();
            breaker.finish(permit, outcome, ends);
        }
        let permit = breaker.admit(call.at);
        cost.count(call, permit.is_some());
        cost.openings += breaker.take_openings();
        if let Some(permit) = permit {
            in_flight.insert((call.at + call.takes, index), (permit, call.outcome));
        }
    }
    cost
}
