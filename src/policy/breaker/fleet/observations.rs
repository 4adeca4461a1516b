//! What a breaker remembers of its own calls in order to report it to the fleet.

use super::report::{Streak, millis};
use crate::policy::Moment;

/// The facts that go into this replica's report. A breaker keeps them even when it isn't in a fleet.
#[derive(Debug, Default)]
pub struct Observations {
    /// The failed calls that were sent since the latest success.
    pub failures: Option<Streak>,
    /// When the latest successful call was sent.
    pub success: Option<Moment>,
    /// When the last successful call before the circuit opened was sent.
    pub well_at: Option<Moment>,
    /// When a response last ended a silence.
    pub answered_again: Option<Moment>,
    /// When the probe that closed the circuit was sent.
    pub recovered: Option<Moment>,
    /// When this replica's latest cooldown ends.
    pub rest_until: Moment,
}

impl Observations {
    /// Records the success of a call sent at `sent`. It ends the run of failures, unless they were all sent later.
    pub fn count_success(&mut self, sent: Moment) {
        self.success = self.success.max(Some(sent));
        self.failures.take_if(|run| run.first <= millis(sent));
    }

    /// Adds a call to the run of failures, unless a later call has succeeded. `cause` is the hash of its key or tenant,
    /// or 0.
    pub fn count_failure(&mut self, sent: Moment, cause: u64) {
        if self.success.is_some_and(|success| success > sent) {
            return;
        }
        let sent = millis(sent);
        let run = self.failures.get_or_insert(Streak { calls: 0, first: sent, latest: sent, cause });
        run.calls = run.calls.saturating_add(1);
        run.first = run.first.min(sent);
        run.latest = run.latest.max(sent);
        run.cause = if run.cause == cause { cause } else { 0 };
    }
}
