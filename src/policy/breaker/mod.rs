//! The circuit breaker: a state machine that hands out tickets and hears their results.

mod change;
mod cooldown;
mod evidence;
mod history;
mod settings;
#[cfg(test)]
mod tests;
mod ticket;
mod traffic;
mod waiting;

use std::time::Duration;

pub use change::{Change, Reason, State};
use cooldown::Outage;
use evidence::Evidence;
use history::History;
pub use settings::{Auto, Mode, Settings};
pub use ticket::{Blocked, Thresholds, Ticket, Verdict};
use traffic::Traffic;
use waiting::{SlowCalls, Stall};

use super::Moment;
use super::outcome::Outcome;
use super::window::{Counts, Window};

/// A half-open circuit that sees no call for this long closes: its evidence is too old to act on.
const FORGET_AFTER: Duration = Duration::from_secs(300);
/// Spreads the probes of replicas that opened together.
const JITTER: f64 = 0.1;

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
    /// Tickets below this number were issued before the last change of state.
    first_current_ticket: u64,
    evidence: Evidence,
    outage: Outage,
    history: History,
    traffic: Traffic,
    stall: Stall,
    slow_calls: SlowCalls,
    jitter: fastrand::Rng,
    changes: Vec<Change>,
}

/// A call's steps.
impl Breaker {
    pub fn new(settings: Settings, seed: u64) -> Self {
        Self {
            phase: Phase::Closed,
            first_current_ticket: 0,
            evidence: Evidence::new(&settings),
            outage: Outage::default(),
            history: History::default(),
            traffic: Traffic::default(),
            stall: Stall::default(),
            slow_calls: SlowCalls::default(),
            jitter: fastrand::Rng::with_seed(seed),
            changes: Vec::new(),
            settings,
        }
    }

    /// Notes a call's arrival and says whether it would be admitted, without taking a probe's place.
    pub fn arrive(&mut self, now: Moment) -> Result<(), Blocked> {
        self.advance(now);
        self.traffic.count_arrival(now);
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
        // What shadow mode lets through is kept from the breaker, so that it moves just as it would if it blocked.
        let number = self.next_probe_in(now).is_none().then(|| self.enrol(now));
        Ok(Ticket { number, issued: now, answered: false })
    }

    /// Asks again for a call that has sent nothing yet, since the state may have changed while it connected.
    pub fn confirm(&mut self, ticket: &mut Ticket, now: Moment) -> Result<(), Blocked> {
        self.advance(now);
        if !self.is_current(ticket) {
            let stale = std::mem::replace(ticket, self.admit(now)?);
            self.settle(stale, Outcome::Ignored, now);
        }
        Ok(())
    }

    /// A further attempt needs a circuit that has been closed ever since the call was admitted. So a probe gets none.
    pub fn may_retry(&mut self, ticket: &Ticket, now: Moment) -> bool {
        self.advance(now);
        self.state() == State::Closed && self.is_current(ticket)
    }

    /// Ends the wait of a call whose answer has begun. Its result follows with the end of the body.
    pub fn hear(&mut self, ticket: &mut Ticket, verdict: Verdict, now: Moment) {
        self.advance(now);
        let Some(number) = ticket.number.filter(|_| !ticket.answered) else { return };
        ticket.answered = true;
        self.stall.end(number);
        self.slow_calls.stop_watching(number);
        // Late successes too: they are how a route that has become slower is learned.
        if verdict.outcome == Outcome::Success {
            self.traffic.count_success(now.saturating_sub(ticket.issued));
        }
        if verdict.answered && verdict.outcome != Outcome::Failure {
            self.stall.count_answer(&self.traffic, now);
        }
    }

    /// Takes a call's result, and gives what the call counts as.
    pub fn settle(&mut self, mut ticket: Ticket, verdict: impl Into<Verdict>, now: Moment) -> Outcome {
        let verdict = verdict.into();
        self.hear(&mut ticket, verdict, now);
        match ticket.number {
            Some(number) if self.slow_calls.end(number) => return Outcome::Failure,
            Some(number) => self.count(number, verdict, now),
            None => {}
        }
        verdict.outcome
    }

    fn enrol(&mut self, now: Moment) -> u64 {
        let number = self.history.admit();
        self.evidence.waiting += 1;
        if let Phase::HalfOpen { successes, .. } = self.phase {
            let latest_probe = Some(Probe { number, overdue: now + self.cooldown(now) });
            self.phase = Phase::HalfOpen { successes, latest_probe, latest_call: now };
        }
        match (self.settings.slow_call, self.phase) {
            (Some(Auto::Fitted), Phase::Closed) => self.stall.watch(number, now),
            (Some(Auto::Exactly(_)), _) => self.slow_calls.watch(number, now),
            _ => {}
        }
        number
    }

    fn is_current(&self, ticket: &Ticket) -> bool {
        ticket.number.is_some_and(|number| number >= self.first_current_ticket)
    }
}

/// The changes of state.
impl Breaker {
    /// Makes the changes that time alone brings, each at the moment when it was due.
    pub fn advance(&mut self, now: Moment) {
        while let Some(due) = self.next_deadline().filter(|&due| due <= now) {
            if self.slow_call_due() == Some(due) {
                if let Some(number) = self.slow_calls.take_oldest_as_overdue() {
                    self.count(number, Outcome::Failure.into(), due);
                }
                continue;
            }
            match self.phase {
                Phase::Closed => {
                    if let Some(waited) = self.stall.look(&self.traffic, due) {
                        self.open(Reason::Stall { waited }, None, due);
                    }
                }
                Phase::Open { .. } => {
                    let phase = Phase::HalfOpen { successes: 0, latest_probe: None, latest_call: due };
                    self.enter(phase, Reason::CooldownEnded, due);
                }
                Phase::HalfOpen { .. } => self.close(Reason::NoCalls, due),
            }
        }
    }

    /// When [`Self::advance`] next has something to do.
    pub fn next_deadline(&self) -> Option<Moment> {
        let of_phase = match self.phase {
            Phase::Closed => self.stall.look_at(),
            Phase::Open { until } => Some(until),
            Phase::HalfOpen { latest_call, .. } => Some(latest_call + FORGET_AFTER),
        };
        match (of_phase, self.slow_call_due()) {
            (Some(one), Some(other)) => Some(one.min(other)),
            (one, other) => one.or(other),
        }
    }

    /// Takes new settings, and keeps the state.
    pub fn reconfigure(&mut self, settings: Settings, now: Moment) {
        if settings.window != self.settings.window {
            self.evidence.window = Window::new(settings.window);
        }
        if settings.slow_call != self.settings.slow_call {
            self.stall = Stall::default();
        }
        if let Phase::Open { until } = &mut self.phase {
            *until = (*until).min(now + settings.max_cooldown.mul_f64(1.0 + JITTER));
        }
        self.settings = settings;
    }

    /// Forgets what it has seen, which was of another upstream.
    pub fn change_upstream(&mut self, now: Moment) {
        self.traffic = Traffic::default();
        self.history.forget_all();
        self.close(Reason::UpstreamChanged, now);
    }

    /// The changes of state since this was last asked, for the caller to report once it holds no lock.
    pub fn take_changes(&mut self) -> Vec<Change> {
        std::mem::take(&mut self.changes)
    }

    fn count(&mut self, number: u64, Verdict { outcome, retry_after, .. }: Verdict, now: Moment) {
        self.history.mark(number, outcome);
        if number < self.first_current_ticket {
            return;
        }
        match &mut self.phase {
            Phase::Closed => {
                self.evidence.count(number, outcome, now);
                if let Some(reason) = self.reason_to_open(number, outcome, now) {
                    self.open(reason, retry_after, now);
                }
            }
            Phase::HalfOpen { .. } if outcome == Outcome::Failure => {
                self.outage.count_failure();
                self.open(Reason::ProbeFailed, retry_after, now);
            }
            Phase::HalfOpen { successes, latest_probe, .. } => {
                latest_probe.take_if(|probe| probe.number == number);
                if outcome == Outcome::Success {
                    self.outage.count_success();
                    *successes += 1;
                    if *successes >= self.settings.successes_to_close {
                        let reason = Reason::ProbesSucceeded(*successes);
                        self.close(reason, now);
                    }
                }
            }
            Phase::Open { .. } => {}
        }
    }

    fn reason_to_open(&mut self, number: u64, outcome: Outcome, now: Moment) -> Option<Reason> {
        let Self { evidence, settings, history, traffic, .. } = self;
        match outcome {
            Outcome::Failure => (evidence.too_long_a_run(number, settings, history, traffic))
                .or_else(|| evidence.too_high_a_rate(settings, history, now)),
            // It may be the call that fills the window.
            Outcome::Success => evidence.too_high_a_rate(settings, history, now),
            Outcome::Ignored | Outcome::Blocked => None,
        }
    }

    fn slow_call_due(&self) -> Option<Moment> {
        let Some(Auto::Exactly(limit)) = self.settings.slow_call else { return None };
        Some(self.slow_calls.oldest_since()? + limit)
    }

    fn cooldown(&self, now: Moment) -> Duration {
        let outage = if self.state() == State::Closed { Outage::beginning(now) } else { self.outage };
        outage.cooldown(&self.settings, &self.traffic, now)
    }

    fn open(&mut self, reason: Reason, retry_after: Option<Duration>, now: Moment) {
        if self.state() == State::Closed {
            self.outage = Outage::beginning(now);
        }
        let cooldown = self.cooldown(now).max(retry_after.unwrap_or_default().min(self.settings.max_cooldown));
        let until = now + cooldown + cooldown.mul_f64(JITTER * self.jitter.f64());
        self.enter(Phase::Open { until }, reason, now);
    }

    fn close(&mut self, reason: Reason, now: Moment) {
        self.evidence = Evidence::new(&self.settings);
        self.history.forget_outage();
        self.enter(Phase::Closed, reason, now);
    }

    fn enter(&mut self, phase: Phase, reason: Reason, at: Moment) {
        let from = self.state();
        self.phase = phase;
        self.first_current_ticket = self.history.next();
        self.stall = Stall::default();
        self.changes.push(Change { from, to: self.state(), at, reason });
    }
}

/// What can be seen from outside.
impl Breaker {
    pub fn state(&self) -> State {
        match self.phase {
            Phase::Closed => State::Closed,
            Phase::Open { .. } => State::Open,
            Phase::HalfOpen { .. } => State::HalfOpen,
        }
    }

    pub fn blocked(&self, now: Moment) -> Option<Blocked> {
        self.next_probe_in(now).filter(|_| self.settings.mode == Mode::Enforce).map(|retry_in| Blocked { retry_in })
    }

    /// `None` while calls go through.
    pub fn next_probe_in(&self, now: Moment) -> Option<Duration> {
        match self.phase {
            Phase::Open { until } => Some(until.saturating_sub(now)),
            Phase::HalfOpen { latest_probe: Some(probe), .. } if now < probe.overdue => Some(probe.overdue - now),
            Phase::HalfOpen { .. } | Phase::Closed => None,
        }
    }

    pub fn thresholds(&self, now: Moment) -> Thresholds {
        Thresholds {
            consecutive_failures: match self.settings.consecutive_failures {
                Auto::Exactly(failures) => failures,
                Auto::Fitted => self.history.run_needed(self.traffic.rate()),
            },
            slow_call: self.settings.slow_call.map(|slow_call| match slow_call {
                Auto::Exactly(limit) => limit,
                Auto::Fitted => Stall::limit(&self.traffic),
            }),
            cooldown: self.cooldown(now),
        }
    }

    pub fn failures_in_a_row(&self) -> u32 {
        self.evidence.failures_in_a_row
    }

    /// The calls in the sliding window, and the failures among them.
    pub fn window(&mut self, now: Moment) -> (u64, u64) {
        let Counts { calls, events } = self.evidence.window.total(now);
        (calls, events)
    }
}
