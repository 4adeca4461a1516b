//! Waiting on silence: a payment sent into a hung gateway must be reconciled, and one that waits costs only time.

use std::time::Duration;

use super::{Blocked, Breaker, CallIdentity, CircuitPermit, Mode, Phase};
use crate::policy::Moment;

const SHORTEST_GAP: Duration = Duration::from_millis(500);
const RETRY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug)]
pub(super) struct Silence {
    pub began: Moment,
    /// An answer to an earlier call may be a straggler from before the hang.
    ended_by: u64,
    /// When the next call goes out to test the gateway.
    next_test: Moment,
}

/// What a call that has been waiting does next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Send,
    /// It asks again then, or when [`super::Effects::wake_waiting`] is set.
    WaitUntil(Moment),
    /// The circuit has opened, or half of the call's timeout has gone by: it would hardly be answered in the rest.
    Refuse(Blocked),
}

impl Breaker {
    pub fn is_silent(&self) -> bool {
        self.silence.is_some()
    }

    /// For a ticket that [`CircuitPermit::must_wait`].
    pub fn proceed(&mut self, circuit_permit: &mut CircuitPermit, now: Moment) -> Step {
        let step = self.next_step(circuit_permit, now);
        if step == Step::Send && circuit_permit.must_wait() {
            *circuit_permit = self.issue_at_once(std::mem::take(&mut circuit_permit.call), now);
        }
        step
    }

    /// What [`Self::proceed`] would say, without taking a test's or a probe's place.
    pub fn next_step(&mut self, circuit_permit: &CircuitPermit, now: Moment) -> Step {
        let Some(gives_up) = circuit_permit.gives_up else { return Step::Send };
        if let Err(blocked) = self.check(&circuit_permit.call, now) {
            return Step::Refuse(blocked);
        }
        match self.silent_until(&circuit_permit.call, now) {
            Some(_) if now >= gives_up => Step::Refuse(Blocked { retry_in: RETRY }),
            Some(next_test) => Step::WaitUntil(next_test.min(gives_up)),
            None => Step::Send,
        }
    }

    /// For a call that has just passed [`Self::check`].
    pub(in crate::policy) fn issue(&mut self, call: CallIdentity, now: Moment) -> CircuitPermit {
        self.listen(now);
        match call.timeout.filter(|_| self.silent_until(&call, now).is_some()) {
            None => self.issue_at_once(call, now),
            Some(_) if self.settings.mode == Mode::Shadow => {
                CircuitPermit { would_wait: true, ..CircuitPermit::new(None, call, now) }
            }
            Some(timeout) => CircuitPermit { gives_up: Some(now + timeout / 2), ..CircuitPermit::new(None, call, now) },
        }
    }

    /// A silence matters only to the next call, so it needs no timer.
    pub(super) fn listen(&mut self, now: Moment) {
        if self.silence.is_some() || !self.stall.should_listen(now) {
            return;
        }
        if self.stall.is_silent(&self.traffic, now) || self.is_fleet_silent(now) {
            let ended_by = if self.traffic.has_succeeded() { self.history.next() - 1 } else { 0 };
            // Alone, the first test goes at once, since a new connection may be all that it takes.
            let others = self.test_gap() * self.silent_peers();
            self.silence = Some(Silence { began: now, ended_by, next_test: now + others.mul_f64(self.jitter.f64()) });
            self.effects.drop_idle_pool = true;
            self.effects.exchange = true;
        }
    }

    /// Takes an answer that is no failure, before its latency is learned.
    pub(super) fn break_silence(&mut self, number: u64, was_watched: bool, latency: Duration, now: Moment) {
        self.stall.overtake(number);
        let Some(silence) = self.silence else { return self.stall.restart(now) };
        // A straggler says nothing of the calls after it. A silent call that is answered later than any straggler
        // shows a gateway that has slowed, whose new pace takes that long to learn.
        let has_slowed = was_watched && latency > self.traffic.beyond_usual();
        if has_slowed {
            self.stall.listen_from(now + latency);
        }
        if has_slowed || number >= silence.ended_by {
            self.own.answered_again = Some(now);
            self.end_silence(now);
        }
    }

    pub(super) fn end_silence(&mut self, now: Moment) {
        if self.silence.take().is_some() {
            self.stall.restart(now);
            self.effects.wake_waiting = true;
            self.effects.exchange = true;
        }
    }

    pub(super) fn count_test(&mut self, now: Moment) {
        if let Some(silence) = self.silence {
            let next_test = now + self.test_gap() * (self.silent_peers() + 1);
            self.silence = Some(Silence { next_test, ..silence });
        }
    }

    /// A test that failed, or was never sent, makes way for the next, so that failures soon open the circuit.
    pub(super) fn test_ended(&mut self, number: u64, now: Moment) {
        if let Some(silence) = self.silence.as_mut().filter(|_| number + 1 == self.history.next()) {
            silence.next_test = now;
            self.effects.wake_waiting = true;
        }
    }

    fn silent_until(&self, call: &CallIdentity, now: Moment) -> Option<Moment> {
        let Silence { next_test, .. } = self.silence?;
        let is_of_others =
            || self.tenants.is_some() && self.stall.few_tenants().is_some_and(|few| !few.contains(&call.tenant_id()));
        let waits = self.settings.wait_on_silence && matches!(self.phase, Phase::Closed) && now < next_test;
        (waits && !is_of_others()).then_some(next_test)
    }

    fn test_gap(&self) -> Duration {
        Duration::from_secs_f64(self.traffic.average_success() * 2.0).max(SHORTEST_GAP)
    }
}
