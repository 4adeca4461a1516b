//! After an outage, asks once more about each doubt whose pause had grown while its gateway couldn't answer.

use jiff::Timestamp;

use crate::journal::{DoubtState, Due, Filter, Journal};
use crate::key::Id;
use crate::policy::breaker::{Reason, State};
use crate::route::{CircuitSnapshot, Route};

/// A pass over one route's open doubts, which begins each time that its circuit closes.
#[derive(Default)]
pub struct Recovery {
    closed_at: Option<Timestamp>,
    /// The pass is over the doubts that were last checked before this time on the shared clock.
    checked_before: u64,
    /// The pass has dealt with the doubts up to this one. `None` means that it is over.
    after: Option<Id>,
}

impl Recovery {
    /// Returns the next doubt of the pass, if there is one.
    pub fn next(
        &mut self,
        journal: &Journal,
        route: &Route,
        circuit: &CircuitSnapshot,
        is_busy: impl Fn(Id) -> bool,
    ) -> Option<Due> {
        if circuit.state == State::Closed && circuit.reason != Reason::Started && self.closed_at != Some(circuit.since)
        {
            let ago = Timestamp::now().as_millisecond().saturating_sub(circuit.since.as_millisecond());
            let checked_before = journal.time().saturating_add_signed(-ago.max(0));
            *self = Self { closed_at: Some(circuit.since), checked_before, after: Some(Id(0)) };
        }
        let filter = Filter { route: Some(route.config.name.to_string()), ..Filter::default() };
        let is_stale = |&id: &Id| {
            let Some(doubt) = journal.row(id).map(|row| row.first) else { return false };
            let is_old = doubt.current_check().is_some_and(|check| check.time < self.checked_before);
            is_old && doubt.write.upstream == route.upstream_hash && !is_busy(id)
        };
        let next = journal.search(self.after?, DoubtState::Open, &filter).find(is_stale);
        self.after = next.map(|id| Id(id.0 - 1));
        next.map(|id| Due { can_wait: true, time: self.checked_before, id })
    }
}
