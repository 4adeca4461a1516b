//! One route's logged calls, with a guess at how the blocked ones would have ended.

use std::collections::HashMap;
use std::num::NonZeroU32;
use std::time::Duration;

use jiff::Timestamp;

use crate::policy::breaker::{Auto, Settings};
use crate::policy::health::CallOutcome;

/// One route's calls from all replicas.
#[derive(Default)]
pub struct RouteCalls {
    /// The calls, of which there is at least one. [`Self::finish`] sorts them by time.
    pub all: Vec<LoggedCall>,
    /// The longest that any call took to time out, which stands for the route's `timeout` setting.
    pub timeout: Option<Duration>,
}

/// One call from the access log. It is kept small, because a log has millions.
#[derive(Clone, Copy)]
pub struct LoggedCall {
    /// When the call arrived, in microseconds since the Unix epoch.
    pub micros: i64,
    /// How long the call took in milliseconds, not counting any wait on a silence.
    pub millis: f32,
    /// What the call counts as. This is never `Blocked`: a blocked call gets a guessed outcome.
    pub outcome: CallOutcome,
    pub handling: Handling,
    pub replica: u16,
    /// A short hash of the idempotency key. 32 bits are enough here and for `tenant`, since a breaker compares them
    /// only with the few that are failing.
    pub key: Option<NonZeroU32>,
    pub tenant: Option<NonZeroU32>,
}

/// What happened to a logged call, as far as that affects how it is replayed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Handling {
    Sent,
    /// The call counted as a failure despite a good status, because of an `answers` rule or `slow_call`.
    GoodStatus,
    NotConnected,
    /// The circuit blocked the call, so its outcome and duration are guesses.
    Blocked,
    /// The call ended in breakerd, for a reason that no breaker setting would change.
    Unsent,
}

impl LoggedCall {
    /// Returns whether the call really succeeded or failed, and so says something about the upstream.
    pub fn is_evidence(&self) -> bool {
        !self.is_guessed() && self.outcome != CallOutcome::Ignored
    }

    /// Returns whether the call ended with this outcome in the log itself, and not by a guess.
    pub fn really_had(&self, outcome: CallOutcome) -> bool {
        !self.is_guessed() && self.outcome == outcome
    }

    pub fn is_guessed(&self) -> bool {
        self.handling == Handling::Blocked
    }

    pub fn time(&self) -> Timestamp {
        Timestamp::from_microsecond(self.micros).unwrap_or_default()
    }

    pub fn takes(&self) -> Duration {
        Duration::from_micros((self.millis * 1000.0) as u64)
    }

    pub fn since(&self, earlier: &Self) -> Duration {
        Duration::from_micros(self.micros.abs_diff(earlier.micros))
    }

    /// Guesses that this call would have had the same outcome and duration as `made`.
    fn end_like(&mut self, made: &Self) {
        (self.outcome, self.millis) = (made.outcome, made.millis);
    }
}

impl RouteCalls {
    /// Sorts the calls and guesses the blocked ones' outcomes. Call it once every log has been read. `present` holds
    /// the route's present settings, if they are known.
    pub fn finish(&mut self, present: Option<&Settings>) {
        self.excuse_slow_responses(present);
        // Every field breaks ties, so that the order of a log's lines can't change the result.
        self.all.sort_unstable_by_key(|call| {
            let &LoggedCall { micros, millis, outcome, handling, replica, key, tenant } = call;
            (micros, millis.to_bits(), outcome as u8, handling as u8, replica, key, tenant)
        });
        if self.all.iter().any(LoggedCall::is_guessed) {
            self.guess_from_nearest();
            self.guess_from_own_failures(|call| call.tenant);
            self.guess_from_own_failures(|call| call.key);
        }
    }

    /// Turns the calls that failed only by being slow into successes, since each replay applies its own `slow_call`.
    fn excuse_slow_responses(&mut self, present: Option<&Settings>) {
        let suspects = self.all.iter().filter(|call| call.handling == Handling::GoodStatus);
        let Some(quickest) = suspects.map(LoggedCall::takes).min() else { return };
        let limit = match present.map(|settings| settings.slow_call) {
            Some(Some(Auto::Exactly(limit))) => limit,
            Some(_) => return,
            // The log doesn't say why such a call failed. Assume `slow_call` only if even the quickest of them was
            // slower than most successes.
            None => {
                let successes = || self.all.iter().filter(|call| call.outcome == CallOutcome::Success);
                if 2 * successes().filter(|call| call.takes() < quickest).count() <= successes().count() {
                    return;
                }
                quickest
            }
        };
        for call in self.all.iter_mut().filter(|call| call.handling == Handling::GoodStatus && call.takes() >= limit) {
            call.outcome = CallOutcome::Success;
        }
    }

    /// Guesses that each blocked call would have ended like the nearest call in time that succeeded or failed.
    fn guess_from_nearest(&mut self) {
        // Each stretch ends with a real outcome, unless it is the last. `before` ended the previous stretch.
        let mut before = None;
        for stretch in self.all.split_inclusive_mut(LoggedCall::is_evidence) {
            let after = stretch.last().copied().filter(LoggedCall::is_evidence);
            for call in stretch.iter_mut().filter(|call| call.is_guessed()) {
                if let Some(nearest) = before.into_iter().chain(after).min_by_key(|made| call.since(made)) {
                    call.end_like(&nearest);
                }
            }
            before = after;
        }
    }

    /// Guesses failure for a blocked call whose `owner`, a tenant or a key, failed both before and after it. Other
    /// callers' successes say nothing about such a call.
    fn guess_from_own_failures(&mut self, owner: fn(&LoggedCall) -> Option<NonZeroU32>) {
        let mut blocked_since_failure: HashMap<_, Vec<usize>> = HashMap::new();
        for index in 0..self.all.len() {
            let call = self.all[index];
            let Some(owner) = owner(&call) else { continue };
            match (call.handling, call.outcome) {
                (Handling::Blocked, _) => {
                    if let Some(blocked) = blocked_since_failure.get_mut(&owner) {
                        blocked.push(index);
                    }
                }
                (Handling::Sent | Handling::GoodStatus, CallOutcome::Failure) => {
                    let blocked = blocked_since_failure.entry(owner).or_default();
                    for index in blocked.drain(..) {
                        self.all[index].end_like(&call);
                    }
                }
                (_, CallOutcome::Success) => drop(blocked_since_failure.remove(&owner)),
                _ => {}
            }
        }
    }
}
