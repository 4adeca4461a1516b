//! The steps that one call takes through the breaker, from its arrival to its result.

use std::time::Duration;

use super::stall::{SHORTEST_SILENCE, SHORTEST_STALL};
use super::state::Probe;
use super::{Auto, Blocked, Breaker, CallIdentity, CallResult, CircuitPermit, Mode, Phase, State};
use crate::policy::Moment;
use crate::policy::health::CallOutcome;

impl Breaker {
    /// Records a call's arrival, and returns an error if it would be blocked. The call does not become a probe yet.
    pub fn arrive(&mut self, call: &CallIdentity, now: Moment) -> Result<(), Blocked> {
        self.advance(now);
        self.traffic.count_arrival(now);
        if let Phase::HalfOpen { latest_call, .. } = &mut self.phase {
            *latest_call = now;
        }
        self.note_caller(call, now);
        self.refusal(call, now)
    }

    /// Returns a permit for the call, unless it is blocked. While the circuit is half open, the call becomes a probe.
    pub fn admit(&mut self, call: CallIdentity, now: Moment) -> Result<CircuitPermit, Blocked> {
        self.check(&call, now).map(|()| self.issue(call, now))
    }

    /// Returns an error if the call would be blocked now, without counting it as an arrival or a probe.
    pub fn check(&mut self, call: &CallIdentity, now: Moment) -> Result<(), Blocked> {
        self.advance(now);
        self.refusal(call, now)
    }

    /// Checks again that an unsent call may go, since the state may have changed while it connected. If the state has
    /// changed and the call may still go, its permit is replaced with a current one.
    pub fn confirm(&mut self, permit: &mut CircuitPermit, now: Moment) -> Result<(), Blocked> {
        self.advance(now);
        if !self.is_current(permit) && !permit.would_wait {
            self.refusal(&permit.call, now)?;
            let fresh = self.issue_at_once(permit.call.clone(), now);
            let stale = std::mem::replace(permit, fresh);
            self.finish(stale, CallOutcome::Ignored, now);
        }
        Ok(())
    }

    /// Returns whether the call may make another attempt. The circuit must have been closed ever since the call was
    /// admitted, so a probe is never retried.
    pub fn may_retry(&mut self, permit: &CircuitPermit, now: Moment) -> bool {
        self.advance(now);
        self.state() == State::Closed && (self.is_current(permit) || permit.would_wait)
    }

    /// Returns whether the call has so far waited no longer than a healthy gateway might take, or isn't being timed.
    pub fn is_within_usual_latency(&self, permit: &CircuitPermit, now: Moment) -> bool {
        let usual = if self.traffic.has_succeeded() { self.traffic.unusual_latency() } else { Duration::ZERO };
        permit.is_untimed || now.saturating_sub(permit.issued) < usual.max(SHORTEST_SILENCE)
    }

    /// Stops timing a call that is waiting for its caller or for breakerd, since that wait isn't the gateway's fault.
    pub fn stop_timing(&mut self, permit: &mut CircuitPermit) {
        permit.is_untimed = true;
        if let Some(number) = permit.number {
            self.stall.end(number);
            self.slow_calls.stop_watching(number);
        }
    }

    /// Starts timing a call again once its streamed request has ended, since the gateway now owes a response. Calls are
    /// timed in the order of their numbers, so this one gets a new number.
    pub fn request_ended(&mut self, permit: &mut CircuitPermit, now: Moment) {
        self.advance(now);
        if matches!(self.phase, Phase::Closed) && self.is_current(permit) {
            let number = self.enroll(&permit.call, now);
            let fresh = CircuitPermit::new(Some(number), permit.call.clone(), now);
            let stale = std::mem::replace(permit, fresh);
            self.finish(stale, CallOutcome::Ignored, now);
        }
    }

    /// Records that the call's response has begun, which ends its wait and gives its latency. The result counts towards
    /// the state only later, in [`Self::finish`].
    pub fn response_began(&mut self, permit: &mut CircuitPermit, result: CallResult, now: Moment) {
        self.advance(now);
        let Some(number) = permit.number.filter(|_| !permit.answered) else { return };
        permit.answered = true;
        let was_watched = self.stall.end(number);
        let latency = now.saturating_sub(permit.issued);
        self.slow_calls.stop_watching(number);
        if result.answered && result.outcome != CallOutcome::Failure {
            self.break_silence(number, was_watched, latency, now);
        } else {
            self.test_ended(number, now);
        }
        // Successes from before a change of state count too: they teach the breaker that a route has become slower.
        if result.outcome == CallOutcome::Success && !permit.is_untimed {
            self.traffic.count_success(latency, self.evidence.waiting.saturating_sub(1), now);
            if number < self.first_current_call && latency >= SHORTEST_STALL {
                self.traffic.count_false_alarm(latency, now);
            }
        }
    }

    /// Counts a probe's result as soon as its response body is flowing, because an event stream may never end.
    pub fn response_flows(&mut self, permit: &mut CircuitPermit, result: CallResult, now: Moment) {
        self.advance(now);
        let is_probe = self.state() == State::HalfOpen && self.is_current(permit) && !permit.counted;
        if let Some(number) = permit.number.filter(|&number| is_probe && !self.slow_calls.is_overdue(number)) {
            permit.counted = true;
            self.count(number, &permit.call, permit.issued, result, now);
        }
    }

    /// Records how a call ended, and returns what it counts as. A call that outlasted a fixed `slow_call` has already
    /// been counted, and is a failure whatever `result` says.
    pub fn finish(&mut self, mut permit: CircuitPermit, result: impl Into<CallResult>, now: Moment) -> CallOutcome {
        let result = result.into();
        self.response_began(&mut permit, result, now);
        let Some(number) = permit.number else { return result.outcome };
        if self.slow_calls.end(number) {
            return CallOutcome::Failure;
        }
        if !permit.counted {
            self.count(number, &permit.call, permit.issued, result, now);
        }
        result.outcome
    }

    /// Returns an error if the route's circuit blocks the call, or if its key or tenant keeps it out.
    fn refusal(&self, call: &CallIdentity, now: Moment) -> Result<(), Blocked> {
        let is_enforced = self.settings.mode == Mode::Enforce;
        let of_caller = || Some(Blocked { retry_in: self.caller_waits(call, now).filter(|_| is_enforced)? });
        self.blocked(now).or_else(of_caller).map_or(Ok(()), Err)
    }

    /// Returns a permit that doesn't wait on a silence.
    pub(super) fn issue_at_once(&mut self, call: CallIdentity, now: Moment) -> CircuitPermit {
        // A call that only shadow mode lets through gets no number, so the state changes as if it had been blocked.
        let is_admitted = self.next_probe_in(now).is_none() && self.caller_waits(&call, now).is_none();
        CircuitPermit::new(is_admitted.then(|| self.enroll(&call, now)), call, now)
    }

    /// Gives the call its number and starts timing it. If it serves as a probe or a test, the next one is put off.
    fn enroll(&mut self, call: &CallIdentity, now: Moment) -> u64 {
        let number = self.results.admit();
        self.evidence.waiting += 1;
        if let Phase::HalfOpen { successes, .. } = self.phase {
            self.own.rest_until = now + self.cooldown(now);
            self.effects.gossip_soon = true;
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

    /// Returns how many failures in a row would open the circuit at this rate of calls.
    pub(super) fn run_needed(&self, calls_a_second: f64) -> u32 {
        match self.settings.consecutive_failures {
            Auto::Exactly(failures) => failures,
            Auto::Fitted => self.results.run_needed(calls_a_second),
        }
    }

    /// Returns whether the call was admitted since the last change of state.
    fn is_current(&self, permit: &CircuitPermit) -> bool {
        permit.number.is_some_and(|number| number >= self.first_current_call)
    }
}
