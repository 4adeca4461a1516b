//! A breaker at work: shared between workers, woken by the real clock, and reporting its changes.

use std::sync::{Arc, Weak};
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::task::AbortHandle;

use super::Permit;
use crate::clock;
use crate::config::RouteConfig;
use crate::policy::Moment;
use crate::policy::breaker::{Blocked, Breaker, Change, Control, Hold, Mode, Reason, State, Thresholds};
use crate::policy::code::Code;
use crate::policy::retry::Budget;
use crate::report::{Tally, events};
use crate::upstream::{Pool, Upstream};

pub struct Circuit {
    name: Arc<str>,
    inner: Mutex<Inner>,
    pub tally: Tally,
}

pub(super) struct Inner {
    pub breaker: Breaker,
    pub budget: Budget,
    pub in_flight: u32,
    max_in_flight: u32,
    pool: Weak<Pool>,
    since: Timestamp,
    reason: Reason,
    outage: Option<(Timestamp, Reason)>,
    pub last_failure: Option<LastFailure>,
    alarm: Option<(Moment, AbortHandle)>,
}

pub enum Refusal {
    Blocked(Blocked),
    /// `max_in_flight` is reached.
    Full,
}

impl Inner {
    fn note(&mut self, change: &Change) {
        (self.since, self.reason) = (clock::time_of_day(change.at), change.reason);
        self.outage = self.outage.or(Some((self.since, self.reason))).filter(|_| change.to != State::Closed);
    }

    fn check_room(&self, now: Moment) -> Result<(), Refusal> {
        match self.breaker.blocked(now) {
            Some(blocked) => Err(Refusal::Blocked(blocked)),
            None if self.in_flight >= self.max_in_flight => Err(Refusal::Full),
            None => Ok(()),
        }
    }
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
    pub hold: Option<Hold>,
    pub next_probe_in: Option<Duration>,
    pub thresholds: Thresholds,
    pub in_flight: u32,
    pub failures_in_a_row: u32,
    /// Calls, and the failures among them.
    pub window: (u64, u64),
    pub last_failure: Option<LastFailure>,
}

impl Circuit {
    pub fn new(config: &RouteConfig, upstream: &Upstream) -> Self {
        let inner = Inner {
            breaker: Breaker::new(config.breaker.clone(), fastrand::u64(..)),
            pool: Arc::downgrade(&upstream.pool),
            budget: Budget::default(),
            in_flight: 0,
            max_in_flight: config.max_in_flight,
            since: Timestamp::now(),
            reason: Reason::Started,
            outage: None,
            last_failure: None,
            alarm: None,
        };
        Self { name: config.name.clone(), inner: Mutex::new(inner), tally: Tally::default() }
    }

    pub fn reconfigure(self: &Arc<Self>, config: &RouteConfig, upstream: &Upstream, url_changed: bool) {
        self.with(|inner| {
            (inner.max_in_flight, inner.pool) = (config.max_in_flight, Arc::downgrade(&upstream.pool));
            inner.breaker.reconfigure(config.breaker.clone(), clock::now());
            if url_changed {
                inner.breaker.change_upstream(clock::now());
            }
        });
    }

    /// Refuses a call before its body is read, if it would be refused afterwards.
    pub fn arrive(self: &Arc<Self>, now: Moment) -> Result<(), Refusal> {
        self.with(|inner| {
            inner.breaker.arrive(now).map_err(Refusal::Blocked)?;
            inner.check_room(now)
        })
    }

    pub fn admit(self: &Arc<Self>, now: Moment) -> Result<Permit, Refusal> {
        self.with(|inner| {
            inner.breaker.advance(now);
            inner.check_room(now)?;
            let ticket = inner.breaker.admit(now).map_err(Refusal::Blocked)?;
            inner.in_flight += 1;
            inner.budget.count_call(now);
            Ok(Permit::new(self.clone(), ticket))
        })
    }

    pub fn control(self: &Arc<Self>, control: Control, duration: Option<Duration>) {
        self.with(|inner| inner.breaker.control(control, duration, clock::now()));
    }

    pub fn view(self: &Arc<Self>) -> View {
        let now = clock::now();
        self.with(|inner| inner.breaker.advance(now));
        let mut inner = self.inner.lock();
        View {
            state: inner.breaker.state(),
            since: inner.since,
            reason: inner.reason,
            outage: inner.outage,
            hold: inner.breaker.hold(),
            next_probe_in: inner.breaker.next_probe_in(now),
            thresholds: inner.breaker.thresholds(now),
            in_flight: inner.in_flight,
            failures_in_a_row: inner.breaker.failures_in_a_row(),
            window: inner.breaker.window(now),
            last_failure: inner.last_failure,
        }
    }

    /// Every step of the breaker goes through here, so that no change goes unreported and no deadline unwatched.
    pub(super) fn with<T>(self: &Arc<Self>, step: impl FnOnce(&mut Inner) -> T) -> T {
        let mut inner = self.inner.lock();
        let result = step(&mut inner);
        if let Some(due) = inner.breaker.next_deadline()
            && inner.alarm.as_ref().is_none_or(|(set_for, _)| due < *set_for)
        {
            self.set_alarm(&mut inner, due);
        }
        let changes = inner.breaker.take_changes();
        if !changes.is_empty() {
            changes.iter().for_each(|change| inner.note(change));
            let (pool, mode) = (inner.pool.upgrade(), inner.breaker.mode());
            drop(inner);
            changes.iter().for_each(|change| self.announce(change, mode, pool.as_deref()));
        }
        result
    }

    fn set_alarm(self: &Arc<Self>, inner: &mut Inner, due: Moment) {
        let circuit = Arc::downgrade(self);
        let alarm = tokio::spawn(async move {
            tokio::time::sleep_until(clock::instant(due)).await;
            if let Some(circuit) = circuit.upgrade() {
                circuit.with(|inner| {
                    inner.alarm.take_if(|(set_for, _)| *set_for == due);
                    inner.breaker.advance(clock::now());
                });
            }
        });
        if let Some((_, later)) = inner.alarm.replace((due, alarm.abort_handle())) {
            later.abort();
        }
    }

    fn announce(&self, change: &Change, mode: Mode, pool: Option<&Pool>) {
        let (route, from, to, reason) = (&*self.name, change.from.name(), change.to.name(), change.reason.to_string());
        events::publish(route, change);
        if from == to {
            return tracing::info!(route, state = to, reason, "circuit keeps its state");
        }
        self.tally.transitions[change.to as usize].add(1);
        if change.to == State::Open {
            tracing::warn!(route, from, to, reason, mode = mode.name(), "circuit changed state");
            // A probe must not fail on a connection that died in the outage.
            pool.inspect(|pool| pool.clear());
        } else {
            tracing::info!(route, from, to, reason, mode = mode.name(), "circuit changed state");
        }
    }
}
