//! One route's calls, with a guess at how those that were blocked would have ended.

use std::collections::HashMap;
use std::num::NonZeroU32;
use std::time::Duration;

use jiff::Timestamp;

use crate::policy::breaker::{Auto, Settings};
use crate::policy::health::CallOutcome;

/// From all replicas, in order of time.
#[derive(Default)]
pub struct Calls {
    all: Vec<Call>,
    /// The longest that a call took to time out.
    pub timeout: Option<Duration>,
}

/// Kept small: a log has millions.
#[derive(Clone, Copy)]
pub struct Call {
    pub micros: i64,
    /// Without its wait on a silence.
    pub millis: f32,
    /// Never `Blocked`: see [`Kind::Blocked`].
    pub outcome: CallOutcome,
    pub kind: Kind,
    pub replica: u16,
    /// Short hashes are enough, since a breaker compares them only with the few that are failing.
    pub key: Option<NonZeroU32>,
    pub tenant: Option<NonZeroU32>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Sent,
    /// It counted as a failure in spite of its status: by a rule for answers, or by `slow_call`.
    GoodStatus,
    NotConnected,
    /// Its outcome and duration are guesses.
    Blocked,
    /// It ended in breakerd, for a reason that no breaker setting changes.
    Unsent,
}

impl Call {
    /// It was made, and says something about the upstream.
    pub fn is_evidence(&self) -> bool {
        !self.is_guessed() && self.outcome != CallOutcome::Ignored
    }

    pub fn is_guessed(&self) -> bool {
        self.kind == Kind::Blocked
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

    fn end_like(&mut self, made: &Self) {
        (self.outcome, self.millis) = (made.outcome, made.millis);
    }
}

impl Calls {
    /// Never empty.
    pub fn all(&self) -> &[Call] {
        &self.all
    }

    pub fn push(&mut self, call: Call) {
        self.all.push(call);
    }

    /// Once every log has been read.
    pub fn finish(&mut self, present: Option<&Settings>) {
        self.excuse_slow_answers(present);
        self.all.sort_unstable_by_key(|call| {
            (
                call.micros,
                call.millis.to_bits(),
                call.outcome as u8,
                call.kind as u8,
                call.replica,
                call.key,
                call.tenant,
            )
        });
        if self.all.iter().any(Call::is_guessed) {
            self.guess_from_nearest();
            self.guess_from_own_failures(|call| call.tenant);
            self.guess_from_own_failures(|call| call.key);
        }
    }

    /// An answer that was only slow is a success, since each replay applies its own `slow_call`.
    fn excuse_slow_answers(&mut self, present: Option<&Settings>) {
        let suspects = self.all.iter().filter(|call| call.kind == Kind::GoodStatus);
        let Some(quickest) = suspects.map(Call::takes).min() else { return };
        let limit = match present.map(|settings| settings.slow_call) {
            Some(Some(Auto::Exactly(limit))) => limit,
            Some(_) => return,
            // A line doesn't name the cause, but a `slow_call` would have let the usual answer pass.
            None => {
                let successes = || self.all.iter().filter(|call| call.outcome == CallOutcome::Success);
                if 2 * successes().filter(|call| call.takes() < quickest).count() <= successes().count() {
                    return;
                }
                quickest
            }
        };
        for call in self.all.iter_mut().filter(|call| call.kind == Kind::GoodStatus && call.takes() >= limit) {
            call.outcome = CallOutcome::Success;
        }
    }

    fn guess_from_nearest(&mut self) {
        let (calls, mut before, mut start) = (&mut self.all, None, 0);
        while start < calls.len() {
            let end = calls[start..].iter().position(Call::is_evidence).map_or(calls.len(), |offset| start + offset);
            let after = calls.get(end).copied();
            for call in calls[start..end].iter_mut().filter(|call| call.is_guessed()) {
                if let Some(nearest) = before.into_iter().chain(after).min_by_key(|made: &Call| call.since(made)) {
                    call.end_like(&nearest);
                }
            }
            (before, start) = (after, end + 1);
        }
    }

    /// Others' successes say nothing of a tenant or a key that failed both before and after it was blocked.
    fn guess_from_own_failures(&mut self, owner: fn(&Call) -> Option<NonZeroU32>) {
        let mut blocked_since_failure: HashMap<_, Vec<usize>> = HashMap::new();
        for index in 0..self.all.len() {
            let call = self.all[index];
            let Some(owner) = owner(&call) else { continue };
            match (call.kind, call.outcome) {
                (Kind::Blocked, _) => {
                    if let Some(blocked) = blocked_since_failure.get_mut(&owner) {
                        blocked.push(index);
                    }
                }
                (Kind::Sent | Kind::GoodStatus, CallOutcome::Failure) => {
                    let blocked = blocked_since_failure.entry(owner).or_default();
                    blocked.drain(..).for_each(|blocked| self.all[blocked].end_like(&call));
                }
                (_, CallOutcome::Success) => drop(blocked_since_failure.remove(&owner)),
                _ => {}
            }
        }
    }
}
