//! A breaker at work: what it tells operators about itself, and its holds, which end by the time of day.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::holds::{Holds, InForce};
use crate::clock;
use crate::config::PlannedHold;
use crate::journal::Override;
use crate::policy::Moment;
use crate::policy::breaker::{Breaker, Change, Control, Hold, OpenTenant, Reason, Settings, State, Thresholds};
use crate::policy::code::Code;

pub(super) struct Circuit {
    pub breaker: Breaker,
    pub last_failure: Option<LastFailure>,
    since: Timestamp,
    reason: Reason,
    outage: Option<(Timestamp, Reason)>,
    began: Timestamp,
    holds: Holds,
    in_force: Option<InForce>,
    /// Of a planned hold.
    next_start: Option<Timestamp>,
}

#[derive(Clone, Copy)]
pub struct LastFailure {
    pub time: Timestamp,
    pub status: Option<u16>,
    pub error: Option<Code>,
}

/// A circuit at one moment.
pub struct View {
    pub state: State,
    pub since: Timestamp,
    pub reason: Reason,
    /// When and why it left the closed state, while it has not come back.
    pub outage: Option<(Timestamp, Reason)>,
    pub is_silent: bool,
    pub open_tenants: Vec<OpenTenant>,
    pub is_held: bool,
    pub hold_ends: Option<Timestamp>,
    pub hold_note: Option<Arc<str>>,
    pub next_probe_in: Option<Duration>,
    pub thresholds: Thresholds,
    pub failures_in_a_row: u32,
    /// Calls, and the failures among them.
    pub window: (u64, u64),
    pub last_failure: Option<LastFailure>,
}

impl Circuit {
    pub fn new(settings: Settings) -> Self {
        Self {
            breaker: Breaker::new(settings, fastrand::u64(..)),
            last_failure: None,
            since: Timestamp::now(),
            reason: Reason::Started,
            outage: None,
            began: Timestamp::now(),
            holds: Holds::default(),
            in_force: None,
            next_start: None,
        }
    }

    pub fn obey(&mut self, order: &Override) {
        if self.holds.order.as_ref().is_some_and(|obeyed| obeyed.id >= order.id) {
            return;
        }
        self.holds.order = Some(order.clone());
        // A reset from before the start has nothing to reset, unless it ends a hold.
        let is_new = clock::from_unix_millis(order.id.millis() + 1) > self.began;
        let ends_hold = self.breaker.hold().is_some() && self.holds.at(Timestamp::now()).is_none();
        if order.open.is_none() && (is_new || ends_hold) {
            self.breaker.set_hold(None, Reason::Control(Control::Reset, None), clock::now());
        }
        self.apply_holds();
    }

    pub fn plan(&mut self, holds: &[PlannedHold]) {
        self.holds.planned = holds.to_vec();
        self.apply_holds();
    }

    /// The breaker's clock stands still in a pause, and a gateway's maintenance doesn't.
    pub fn follow_time_of_day(&mut self) {
        if self.in_force.is_some() || self.next_start.is_some() {
            self.apply_holds();
        }
    }

    /// When the circuit next has something to do.
    pub fn next_deadline(&self) -> Option<Moment> {
        let planned = self.next_start.map(|start| clock::now() + clock::until(start));
        planned.into_iter().chain(self.breaker.next_deadline()).min()
    }

    fn apply_holds(&mut self) {
        let (time, now) = (Timestamp::now(), clock::now());
        let (wanted, is_held) = (self.holds.at(time), self.breaker.hold().is_some());
        let until = wanted.as_ref().and_then(|hold| hold.until).map(|end| now + clock::until(end));
        // First, so that a hold which has run out gives way to the next without a moment between them.
        self.breaker.move_hold_end(until);
        match &wanted {
            Some(hold) if wanted != self.in_force || !is_held => {
                self.breaker.set_hold(Some(Hold { open: hold.open, until }), hold.reason, now);
            }
            None if is_held => self.breaker.set_hold(None, Reason::HoldEnded, now),
            _ => {}
        }
        (self.in_force, self.next_start) = (wanted, self.holds.next_start(time));
    }

    /// The changes since this was last asked.
    pub fn take_changes(&mut self) -> Vec<Change> {
        let changes = self.breaker.take_changes();
        for change in &changes {
            (self.since, self.reason) = (clock::time_of_day(change.at), change.reason);
            self.outage = self.outage.or(Some((self.since, self.reason))).filter(|_| change.to != State::Closed);
        }
        changes
    }

    /// When and why the outage began, in words. `None` while it is closed.
    pub fn outage(&self) -> Option<(Timestamp, String)> {
        let (since, reason) = self.outage?;
        let note = self.in_force.as_ref().and_then(|hold| hold.note.as_ref());
        Some((since, note.map_or_else(|| reason.to_string(), |note| format!("{reason}: {note}"))))
    }

    pub fn view(&mut self, now: Moment) -> View {
        View {
            state: self.breaker.state(),
            since: self.since,
            reason: self.reason,
            outage: self.outage,
            is_silent: self.breaker.is_silent(),
            open_tenants: self.breaker.open_tenants(now),
            is_held: self.breaker.hold().is_some(),
            hold_ends: self.in_force.as_ref().and_then(|hold| hold.until),
            hold_note: self.in_force.as_ref().and_then(|hold| hold.note.clone()),
            next_probe_in: self.breaker.next_probe_in(now),
            thresholds: self.breaker.thresholds(now),
            failures_in_a_row: self.breaker.failures_in_a_row(),
            window: self.breaker.window(now),
            last_failure: self.last_failure,
        }
    }
}
