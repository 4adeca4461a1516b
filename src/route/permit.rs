//! A call's place in a circuit.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::circuit::{Circuit, LastFailure};
use crate::clock;
use crate::policy::Moment;
use crate::policy::breaker::{Blocked, Ticket, Verdict};
use crate::policy::outcome::Outcome;
use crate::policy::retry::{self, Situation};
use crate::report::Record;

/// Dropped unsettled, it counts as nothing.
pub struct Permit {
    circuit: Arc<Circuit>,
    ticket: Option<Ticket>,
}

impl Permit {
    pub(super) fn new(circuit: Arc<Circuit>, ticket: Ticket) -> Self {
        Self { circuit, ticket: Some(ticket) }
    }

    pub fn confirm(&mut self, now: Moment) -> Result<(), Blocked> {
        let Some(ticket) = &mut self.ticket else { return Ok(()) };
        self.circuit.with(|inner| inner.breaker.confirm(ticket, now))
    }

    pub fn may_retry(&self, now: Moment) -> bool {
        self.ticket.as_ref().is_some_and(|ticket| self.circuit.with(|inner| inner.breaker.may_retry(ticket, now)))
    }

    /// Decides and draws on the budget in one step. `situation` is told whether the circuit is closed and whether the
    /// budget has room.
    pub fn ask_to_retry(
        &self,
        settings: &retry::Settings,
        now: Moment,
        situation: impl FnOnce(bool, bool) -> Situation,
    ) -> Option<Duration> {
        let ticket = self.ticket.as_ref()?;
        self.circuit.with(|inner| {
            let situation =
                situation(inner.breaker.may_retry(ticket, now), inner.budget.has_room(settings.budget, now));
            retry::decide(settings, &situation).inspect(|_| inner.budget.count_retry(now))
        })
    }

    /// For an answer whose body is still to come.
    pub fn hear(&mut self, verdict: Verdict, now: Moment) {
        if let Some(ticket) = &mut self.ticket {
            self.circuit.with(|inner| inner.breaker.hear(ticket, verdict, now));
        }
    }

    /// Completes the record with what the breaker made of the call.
    pub fn settle(mut self, record: &mut Record, now: Moment) {
        let Some(ticket) = self.ticket.take() else { return };
        record.would_block = ticket.would_block();
        self.circuit.with(|inner| {
            inner.in_flight -= 1;
            record.outcome = inner.breaker.settle(ticket, record.verdict(), now);
            if record.outcome == Outcome::Failure {
                inner.last_failure =
                    Some(LastFailure { time: Timestamp::now(), status: record.status, error: record.error });
            }
        });
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket.take() {
            self.circuit.with(|inner| {
                inner.in_flight -= 1;
                inner.breaker.settle(ticket, Outcome::Ignored, clock::now());
            });
        }
    }
}
