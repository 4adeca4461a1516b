//! The circuit breaker: a state machine that hands out tickets and takes their results.

mod blame;
mod change;
mod cooldown;
mod evidence;
mod fleet;
mod history;
mod latencies;
mod permit;
mod repeats;
mod settings;
mod silence;
mod stall;
mod tenants;
#[cfg(test)]
mod tests;
mod traffic;
mod transitions;
mod waiting;

use std::time::Duration;

pub use change::{Change, Control, Reason, State};
use cooldown::Outage;
use evidence::Evidence;
pub use fleet::Report;
use fleet::{Fleet, Own};
use history::History;
pub use permit::{Blocked, CallIdentity, CallResult, CircuitPermit, Effects, Tenant, Thresholds};
use repeats::FailedKeys;
pub use settings::{Auto, Mode, Settings};
use silence::Silence;
pub use silence::Step;
use stall::{SHORTEST_SILENCE, SHORTEST_STALL, Stall};
use tenants::Tenants;
pub use tenants::{MOST_TENANTS, OpenTenant};
use traffic::Traffic;
use waiting::SlowCalls;

use super::Moment;
use super::health::CallOutcome;
use super::window::Counts;

/// An operator may lift a hold at any time, so callers are never told to stay away longer.
const HELD_RETRY: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug)]
enum Phase {
    Closed,
    Open { until: Moment },
    HalfOpen { successes: u32, latest_probe: Option<Probe>, latest_call: Moment },
    Held(Hold),
}

/// A state that an operator has fixed.
#[derive(Clone, Copy, Debug)]
pub struct Hold {
    pub open: bool,
    pub until: Option<Moment>,
}

#[derive(Clone, Copy, Debug)]
struct Probe {
    number: u64,
    sent: Moment,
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
    silence: Option<Silence>,
    slow_calls: SlowCalls,
    failed_keys: FailedKeys,
    /// The latest success while closed, or since then call with a fair chance of one.
    latest_fresh_call: Option<Moment>,
    tenants: Option<Box<Tenants>>,
    own: Own,
    fleet: Option<Box<Fleet>>,
    effects: Effects,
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
            silence: None,
            slow_calls: SlowCalls::default(),
            failed_keys: FailedKeys::default(),
            latest_fresh_call: None,
            tenants: None,
            own: Own::default(),
            fleet: None,
            effects: Effects::default(),
            jitter: fastrand::Rng::with_seed(seed),
            changes: Vec::new(),
            settings,
        }
    }

    /// Notes a call's arrival and says whether it would be admitted, without taking a probe's place.
    pub fn arrive(&mut self, call: &CallIdentity, now: Moment) -> Result<(), Blocked> {
        self.advance(now);
        self.traffic.count_arrival(now);
        if let Phase::HalfOpen { latest_call, .. } = &mut self.phase {
            *latest_call = now;
        }
        self.note_caller(call, now);
        self.refusal(call, now)
    }

    pub fn admit(&mut self, call: CallIdentity, now: Moment) -> Result<CircuitPermit, Blocked> {
        self.check(&call, now).map(|()| self.issue(call, now))
    }

    pub fn check(&mut self, call: &CallIdentity, now: Moment) -> Result<(), Blocked> {
        self.advance(now);
        self.refusal(call, now)
    }

    /// Asks again for a call that has sent nothing yet, since the state may have changed while it connected.
    pub fn confirm(&mut self, circuit_permit: &mut CircuitPermit, now: Moment) -> Result<(), Blocked> {
        self.advance(now);
        if !self.is_current(circuit_permit) && !circuit_permit.would_wait {
            self.refusal(&circuit_permit.call, now)?;
            let fresh = self.issue_at_once(circuit_permit.call.clone(), now);
            let stale = std::mem::replace(circuit_permit, fresh);
            self.finish(stale, CallOutcome::Ignored, now);
        }
        Ok(())
    }

    /// A further attempt needs a circuit that has been closed ever since the call was admitted. So a probe gets none.
    pub fn may_retry(&mut self, circuit_permit: &CircuitPermit, now: Moment) -> bool {
        self.advance(now);
        self.state() == State::Closed && (self.is_current(circuit_permit) || circuit_permit.would_wait)
    }

    /// Whether a healthy gateway may well take as long as this call has had.
    pub fn has_waited_usually(&self, circuit_permit: &CircuitPermit, now: Moment) -> bool {
        let usual = if self.traffic.has_succeeded() { self.traffic.beyond_usual() } else { Duration::ZERO };
        circuit_permit.is_untimed || now.saturating_sub(circuit_permit.issued) < usual.max(SHORTEST_SILENCE)
    }

    /// For a call that waits for its caller, or for breakerd.
    pub fn stop_timing(&mut self, circuit_permit: &mut CircuitPermit) {
        circuit_permit.is_untimed = true;
        if let Some(number) = circuit_permit.number {
            self.stall.end(number);
            self.slow_calls.stop_watching(number);
        }
    }

    /// From now on the gateway owes an answer. Calls are watched in the order of their numbers, so it gets a new one.
    pub fn request_ended(&mut self, circuit_permit: &mut CircuitPermit, now: Moment) {
        self.advance(now);
        if matches!(self.phase, Phase::Closed) && self.is_current(circuit_permit) {
            let fresh =
                CircuitPermit::new(Some(self.enroll(&circuit_permit.call, now)), circuit_permit.call.clone(), now);
            let stale = std::mem::replace(circuit_permit, fresh);
            self.finish(stale, CallOutcome::Ignored, now);
        }
    }

    /// Ends the wait of a call whose answer has begun. Its result follows with the end of the body.
    pub fn answer_began(&mut self, circuit_permit: &mut CircuitPermit, result: CallResult, now: Moment) {
        self.advance(now);
        let Some(number) = circuit_permit.number.filter(|_| !circuit_permit.answered) else { return };
        circuit_permit.answered = true;
        let (was_watched, latency) = (self.stall.end(number), now.saturating_sub(circuit_permit.issued));
        self.slow_calls.stop_watching(number);
        if result.answered && result.outcome != CallOutcome::Failure {
            self.break_silence(number, was_watched, latency, now);
        } else {
            self.test_ended(number, now);
        }
        // Late successes too: they are how a route that has become slower is learned.
        if result.outcome == CallOutcome::Success && !circuit_permit.is_untimed {
            self.traffic.count_success(latency, self.evidence.waiting.saturating_sub(1), now);
            if number < self.first_current_ticket && latency >= SHORTEST_STALL {
                self.traffic.count_false_alarm(latency, now);
            }
        }
    }

    /// A probe whose answer is flowing has succeeded: an event stream has no end to wait for.
    pub fn answer_flows(&mut self, circuit_permit: &mut CircuitPermit, result: CallResult, now: Moment) {
        self.advance(now);
        let is_probe = self.state() == State::HalfOpen && self.is_current(circuit_permit) && !circuit_permit.counted;
        if let Some(number) = circuit_permit.number.filter(|&number| is_probe && !self.slow_calls.is_overdue(number)) {
            circuit_permit.counted = true;
            self.count(number, &circuit_permit.call, circuit_permit.issued, result, now);
        }
    }

    /// Takes a call's result, and gives what the call counts as.
    pub fn finish(
        &mut self,
        mut circuit_permit: CircuitPermit,
        result: impl Into<CallResult>,
        now: Moment,
    ) -> CallOutcome {
        let result = result.into();
        self.answer_began(&mut circuit_permit, result, now);
        match circuit_permit.number {
            Some(number) if self.slow_calls.end(number) => return CallOutcome::Failure,
            Some(number) if !circuit_permit.counted => {
                self.count(number, &circuit_permit.call, circuit_permit.issued, result, now)
            }
            _ => {}
        }
        result.outcome
    }

    fn refusal(&self, call: &CallIdentity, now: Moment) -> Result<(), Blocked> {
        self.blocked(now).or_else(|| self.blocked_caller(call, now)).map_or(Ok(()), Err)
    }

    fn issue_at_once(&mut self, call: CallIdentity, now: Moment) -> CircuitPermit {
        // What shadow mode lets through is kept from the breaker, so that it moves just as it would if it blocked.
        let is_admitted = self.next_probe_in(now).is_none() && self.caller_waits(&call, now).is_none();
        CircuitPermit::new(is_admitted.then(|| self.enroll(&call, now)), call, now)
    }

    fn enroll(&mut self, call: &CallIdentity, now: Moment) -> u64 {
        let number = self.history.admit();
        self.evidence.waiting += 1;
        if let Phase::HalfOpen { successes, .. } = self.phase {
            self.own.rest_until = now + self.cooldown(now);
            self.effects.exchange = true;
            let latest_probe = Some(Probe { number, sent: now, overdue: self.own.rest_until });
            self.phase = Phase::HalfOpen { successes, latest_probe, latest_call: now };
        }
        self.count_test(now);
        self.count_tenants_probe(call, now);
        match (self.settings.slow_call, self.phase) {
            (Some(Auto::Fitted), Phase::Closed) => self.stall.watch(number, call.tenant_id(), now),
            (Some(Auto::Exactly(_)), _) => self.slow_calls.watch(number, call, now),
            _ => {}
        }
        number
    }

    fn run_needed(&self, calls_a_second: f64) -> u32 {
        match self.settings.consecutive_failures {
            Auto::Exactly(failures) => failures,
            Auto::Fitted => self.history.run_needed(calls_a_second),
        }
    }

    fn is_current(&self, circuit_permit: &CircuitPermit) -> bool {
        circuit_permit.number.is_some_and(|number| number >= self.first_current_ticket)
    }
}

/// What can be seen from outside.
impl Breaker {
    pub fn state(&self) -> State {
        match self.phase {
            Phase::Closed | Phase::Held(Hold { open: false, .. }) => State::Closed,
            Phase::Open { .. } | Phase::Held(Hold { open: true, .. }) => State::Open,
            Phase::HalfOpen { .. } => State::HalfOpen,
        }
    }

    pub fn mode(&self) -> Mode {
        self.settings.mode
    }

    pub fn hold(&self) -> Option<Hold> {
        if let Phase::Held(hold) = self.phase { Some(hold) } else { None }
    }

    pub fn blocked(&self, now: Moment) -> Option<Blocked> {
        let wait = self.next_probe_in(now);
        let retry_in = match self.phase {
            Phase::Held(Hold { open: true, .. }) => wait.map_or(HELD_RETRY, |wait| wait.min(HELD_RETRY)),
            _ => wait.filter(|_| self.settings.mode == Mode::Enforce)?,
        };
        Some(Blocked { retry_in })
    }

    /// `None` while calls go through, and during a hold with no end.
    pub fn next_probe_in(&self, now: Moment) -> Option<Duration> {
        match self.phase {
            Phase::Open { until } => Some(until.max(self.turn_to_probe()).saturating_sub(now)),
            Phase::Held(Hold { open: true, until: Some(until) }) => Some(until.saturating_sub(now)),
            Phase::HalfOpen { latest_probe, .. } => {
                let until = latest_probe.map_or(Moment::ZERO, |probe| probe.overdue).max(self.turn_to_probe());
                (now < until).then(|| until - now)
            }
            Phase::Closed | Phase::Held(_) => None,
        }
    }

    pub fn thresholds(&self, now: Moment) -> Thresholds {
        Thresholds {
            consecutive_failures: self.run_needed(self.traffic.rate()),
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
