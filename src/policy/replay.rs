//! Plays calls with known fates through a breaker on a virtual clock, and counts what its judgement cost.

use std::collections::BTreeMap;
use std::ops::AddAssign;
use std::time::Duration;

use super::Moment;
use super::breaker::{Breaker, CallIdentity, CircuitPermit, State};
use super::health::CallOutcome;

/// A call, and how it ends if it is let through.
#[derive(Clone, Copy, Debug)]
pub struct Fate {
    pub at: Moment,
    pub takes: Duration,
    pub outcome: CallOutcome,
    /// The call was never made, so its outcome is a guess.
    pub guessed: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cost {
    /// Calls that were let through and failed.
    pub doomed: u64,
    /// Calls that were blocked, or found no place, and would have succeeded.
    pub refused: u64,
    /// Calls that were sent over a quarter of a second late.
    pub delayed: u64,
    /// How many doomed and refused calls rest on a guess.
    pub guessed_doomed: u64,
    pub guessed_refused: u64,
    /// How often the circuit left the closed state.
    pub openings: u64,
}

impl AddAssign for Cost {
    fn add_assign(&mut self, other: Self) {
        self.doomed += other.doomed;
        self.refused += other.refused;
        self.delayed += other.delayed;
        self.guessed_doomed += other.guessed_doomed;
        self.guessed_refused += other.guessed_refused;
        self.openings += other.openings;
    }
}

/// A breaker of any design, so that others can be compared on the same calls.
pub trait Judge {
    type CircuitPermit;

    fn admit(&mut self, now: Moment) -> Option<Self::CircuitPermit>;
    fn finish(&mut self, circuit_permit: Self::CircuitPermit, outcome: CallOutcome, now: Moment);
    /// Since this was last asked.
    fn take_openings(&mut self) -> u64;
}

impl Judge for Breaker {
    type CircuitPermit = CircuitPermit;

    fn admit(&mut self, now: Moment) -> Option<CircuitPermit> {
        self.arrive(&CallIdentity::default(), now).and_then(|()| Self::admit(self, CallIdentity::default(), now)).ok()
    }

    fn finish(&mut self, circuit_permit: CircuitPermit, outcome: CallOutcome, now: Moment) {
        Self::finish(self, circuit_permit, outcome, now);
    }

    fn take_openings(&mut self) -> u64 {
        self.take_changes().iter().filter(|change| change.from == State::Closed).count() as u64
    }
}

/// `calls` come in order of time, and none waits. [`super::simulation`] plays whole sidecars.
pub fn replay<J: Judge>(mut judge: J, calls: impl IntoIterator<Item = Fate>) -> Cost {
    let (mut cost, mut in_flight) = (Cost::default(), BTreeMap::new());
    for (index, call) in calls.into_iter().enumerate() {
        while let Some(earliest) = in_flight.first_entry().filter(|entry| *entry.key() <= (call.at, index)) {
            let ((ends, _), (circuit_permit, outcome)) = earliest.remove_entry();
            judge.finish(circuit_permit, outcome, ends);
        }
        let circuit_permit = judge.admit(call.at);
        let (doomed, refused) = match circuit_permit {
            Some(_) => (u64::from(call.outcome == CallOutcome::Failure), 0),
            None => (0, u64::from(call.outcome == CallOutcome::Success)),
        };
        let (guessed_doomed, guessed_refused) = if call.guessed { (doomed, refused) } else { (0, 0) };
        cost += Cost { doomed, refused, delayed: 0, guessed_doomed, guessed_refused, openings: judge.take_openings() };
        if let Some(circuit_permit) = circuit_permit {
            in_flight.insert((call.at + call.takes, index), (circuit_permit, call.outcome));
        }
    }
    cost
}
