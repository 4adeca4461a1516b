//! The circuit breaker: a state machine that hands out tickets and hears their results.

mod change;
mod settings;
#[cfg(test)]
mod tests;

use std::time::Duration;

pub use change::{Change, Reason, State};
pub use settings::Settings;

use super::Moment;
use super::outcome::Outcome;
use super::window::{Counts, Window};

/// A half-open circuit that sees no call for this long closes: its evidence is too old to act on.
const FORGET_AFTER: Duration = Duration::from_secs(300);
/// Spreads the probes of replicas that opened together.
const JITTER: f64 = 0.1;

/// Leave for one call. It can't be copied, so a call counts once.
#[derive(Debug)]
pub struct Ticket {
    number: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Blocked {
    /// How long until a call may be let through.
    pub retry_in: Duration,
}

#[derive(Clone, Copy, Debug)]
enum Phase {
    Closed,
    Open { until: Moment },
    HalfOpen { successes: u32, latest_probe: Option<Probe>, latest_call: Moment },
}

#[derive(Clone, Copy, Debug)]
struct Probe {
    number: u64,
    /// When another probe may go out although this one hasn't come back.
    overdue: Moment,
}

#[derive(Debug)]
pub struct Breaker {
    settings: Settings,
    phase: Phase,
    next_ticket: u64,
    /// Tickets below this number were issued before the last change of state.
    first_current_ticket: u64,
    failures_in_a_row: u32,
    window: Window,
    failed_probes: u32,
    jitter: fastrand::Rng,
    changes: Vec<Change>,
}

impl Breaker {
    pub fn new(settings: Settings, seed: u64) -> Self {
        Self {
            phase: Phase::Closed,
            next_ticket: 0,
            first_current_ticket: 0,
            failures_in_a_row: 0,
            window: Window::new(settings.window),
            failed_probes: 0,
            jitter: fastrand::Rng::with_seed(seed),
            changes: Vec::new(),
            settings,
        }
    }

    /// Notes a call's arrival and says whether it would be admitted, without taking a probe's place.
    pub fn arrive(&mut self, now: Moment) -> Result<(), Blocked> {
        self.advance(now);
        if let Phase::HalfOpen { latest_call, .. } = &mut self.phase {
            *latest_call = now;
        }
        self.blocked(now).map_or(Ok(()), Err)
    }

    pub fn admit(&mut self, now: Moment) -> Result<Ticket, Blocked> {
        self.advance(now);
        if let Some(blocked) = self.blocked(now) {
            return Err(blocked);
        }
        let number = self.next_ticket;
        self.next_ticket += 1;
        if let Phase::HalfOpen { successes, .. } = self.phase {
            let latest_probe = Some(Probe { number, overdue: now + self.cooldown() });
            self.phase = Phase::HalfOpen { successes, latest_probe, latest_call: now };
        }
        Ok(Ticket { number })
    }

    /// Asks again for a call that has sent nothing yet, since the state may have changed while it connected.
    pub fn confirm(&mut self, ticket: &mut Ticket, now: Moment) -> Result<(), Blocked> {
        self.advance(now);
        if !self.is_current(ticket) {
            let stale = std::mem::replace(ticket, self.admit(now)?);
            self.settle(stale, Outcome::Ignored, None, now);
        }
        Ok(())
    }

    /// A further attempt needs a circuit that has been closed ever since the call was admitted. So a probe gets none.
    pub fn may_retry(&mut self, ticket: &Ticket, now: Moment) -> bool {
        self.advance(now);
        self.state() == State::Closed && self.is_current(ticket)
    }

    /// Takes new settings, and keeps the state.
    pub fn reconfigure(&mut self, settings: Settings, now: Moment) {
        if settings.window != self.settings.window {
            self.window = Window::new(settings.window);
        }
        if let Phase::Open { until } = &mut self.phase {
            *until = (*until).min(now + settings.max_cooldown.mul_f64(1.0 + JITTER));
        }
        self.settings = settings;
    }

    /// Forgets what it has seen, which was of another upstream.
    pub fn change_upstream(&mut self, now: Moment) {
        self.close(Reason::UpstreamChanged, now);
    }

    /// Takes a call's result. `retry_after` is how long a failing answer asked to be left alone.
    pub fn settle(&mut self, ticket: Ticket, outcome: Outcome, retry_after: Option<Duration>, now: Moment) {
        self.advance(now);
        if !self.is_current(&ticket) {
            return;
        }
        match (&mut self.phase, outcome) {
            (Phase::Closed, Outcome::Success | Outcome::Failure) => {
                if let Some(reason) = self.count(outcome == Outcome::Failure, now) {
                    self.open(reason, retry_after, now);
                }
            }
            (Phase::HalfOpen { .. }, Outcome::Failure) => {
                self.failed_probes = self.failed_probes.saturating_add(1);
                self.open(Reason::ProbeFailed, retry_after, now);
            }
            (Phase::HalfOpen { successes, latest_probe, .. }, _) => {
                latest_probe.take_if(|probe| probe.number == ticket.number);
                *successes += u32::from(outcome == Outcome::Success);
                if *successes >= self.settings.successes_to_close {
                    let reason = Reason::ProbesSucceeded(*successes);
                    self.close(reason, now);
                }
            }
            (Phase::Closed | Phase::Open { .. }, _) => {}
        }
    }

    /// Makes the changes that time alone brings, each at the moment when it was due.
    pub fn advance(&mut self, now: Moment) {
        while let Some(due) = self.next_deadline().filter(|&due| due <= now) {
            match self.phase {
                Phase::Open { .. } => {
                    let phase = Phase::HalfOpen { successes: 0, latest_probe: None, latest_call: due };
                    self.enter(phase, Reason::CooldownEnded, due);
                }
                Phase::HalfOpen { .. } | Phase::Closed => self.close(Reason::NoCalls, due),
            }
        }
    }

    /// When [`Self::advance`] next has something to do.
    pub fn next_deadline(&self) -> Option<Moment> {
        match self.phase {
            Phase::Closed => None,
            Phase::Open { until } => Some(until),
            Phase::HalfOpen { latest_call, .. } => Some(latest_call + FORGET_AFTER),
        }
    }

    /// The changes of state since this was last asked, for the caller to report once it holds no lock.
    pub fn take_changes(&mut self) -> Vec<Change> {
        std::mem::take(&mut self.changes)
    }

    pub fn state(&self) -> State {
        match self.phase {
            Phase::Closed => State::Closed,
            Phase::Open { .. } => State::Open,
            Phase::HalfOpen { .. } => State::HalfOpen,
        }
    }

    pub fn blocked(&self, now: Moment) -> Option<Blocked> {
        let until = match self.phase {
            Phase::Open { until } => until,
            Phase::HalfOpen { latest_probe: Some(probe), .. } if now < probe.overdue => probe.overdue,
            Phase::HalfOpen { .. } | Phase::Closed => return None,
        };
        Some(Blocked { retry_in: until.saturating_sub(now) })
    }

    pub fn failures_in_a_row(&self) -> u32 {
        self.failures_in_a_row
    }

    /// The calls in the sliding window, and the failures among them.
    pub fn window(&mut self, now: Moment) -> (u64, u64) {
        let Counts { calls, events } = self.window.total(now);
        (calls, events)
    }

    fn is_current(&self, ticket: &Ticket) -> bool {
        ticket.number >= self.first_current_ticket
    }

    /// Counts a result in the closed state, and gives the reason to open if there now is one.
    fn count(&mut self, failed: bool, now: Moment) -> Option<Reason> {
        self.failures_in_a_row = if failed { self.failures_in_a_row.saturating_add(1) } else { 0 };
        self.window.add(Counts { calls: 1, events: failed.into() }, now);
        if self.failures_in_a_row >= self.settings.consecutive_failures {
            return Some(Reason::FailuresInARow { failures: self.failures_in_a_row });
        }
        let (calls, failures) = self.window(now);
        let too_many = failures as f64 / calls as f64 >= self.settings.failure_rate?;
        (too_many && calls >= self.settings.min_calls.into()).then_some(Reason::FailureRate {
            failures,
            calls,
            window: self.settings.window,
        })
    }

    fn cooldown(&self) -> Duration {
        self.settings.cooldown.saturating_mul(2u32.saturating_pow(self.failed_probes)).min(self.settings.max_cooldown)
    }

    fn open(&mut self, reason: Reason, retry_after: Option<Duration>, now: Moment) {
        let asked = retry_after.unwrap_or_default().min(self.settings.max_cooldown);
        let cooldown = self.cooldown().max(asked);
        let until = now + cooldown + cooldown.mul_f64(JITTER * self.jitter.f64());
        self.enter(Phase::Open { until }, reason, now);
    }

    fn close(&mut self, reason: Reason, now: Moment) {
        self.failures_in_a_row = 0;
        self.window = Window::new(self.settings.window);
        self.failed_probes = 0;
        self.enter(Phase::Closed, reason, now);
    }

    fn enter(&mut self, phase: Phase, reason: Reason, at: Moment) {
        let from = self.state();
        self.phase = phase;
        self.first_current_ticket = self.next_ticket;
        self.changes.push(Change { from, to: self.state(), at, reason });
    }
}
