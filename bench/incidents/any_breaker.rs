//! Plays calls through a single breaker of any design, with no limits and no waiting.

use std::collections::BTreeMap;

use breakerd::policy::Moment;
use breakerd::policy::breaker::{Breaker, CallIdentity, CircuitPermit, State};
use breakerd::policy::health::CallOutcome;
use breakerd::policy::replay::{Cost, Fate};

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
/// `policy::simulation` for those.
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
