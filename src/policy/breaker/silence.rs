//! Makes new calls wait, unsent, while the gateway seems to hang. A payment that is sent into a hung gateway must be
//! reconciled, whereas one that waits in breakerd costs only time.
//!
//! `stall` detects the silence. Test calls then go out at intervals, and a good response to one releases the rest.

use std::time::Duration;

use super::state::Silence;
use super::{Blocked, Breaker, CallIdentity, CircuitPermit, Mode, Phase};
use crate::policy::Moment;

/// The shortest interval between test calls, unless one of them fails.
const SHORTEST_GAP: Duration = Duration::from_millis(500);
/// When a call that gave up waiting is told to try again.
const RETRY: Duration = Duration::from_secs(1);

/// What a call that is waiting on a silence must do next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Send,
    /// The call asks again at this time, or sooner if [`super::Effects::wake_waiting`] is set.
    WaitUntil(Moment),
    /// The call is refused. Either the circuit has opened, or half of the call's timeout has passed and the rest would
    /// hardly be enough for a response.
    Refuse(Blocked),
}

impl Breaker {
    pub fn is_silent(&self) -> bool {
        self.silence.is_some()
    }

    /// Returns what a call whose permit [must wait](CircuitPermit::must_wait) does next. With [`Step::Send`], the
    /// permit is replaced by one that lets the call go.
    pub fn proceed(&mut self, permit: &mut CircuitPermit, now: Moment) -> Step {
        let step = self.next_step(permit, now);
        if step == Step::Send && permit.must_wait() {
            *permit = self.issue_at_once(std::mem::take(&mut permit.call), now);
        }
        step
    }

    /// Returns what [`Self::proceed`] would, but leaves the permit as it is and doesn't make the call a test or a
    /// probe.
    pub fn next_step(&mut self, permit: &CircuitPermit, now: Moment) -> Step {
        let Some(gives_up) = permit.gives_up else { return Step::Send };
        if let Err(blocked) = self.check(&permit.call, now) {
            return Step::Refuse(blocked);
        }
        match self.silent_until(&permit.call, now) {
            Some(_) if now >= gives_up => Step::Refuse(Blocked { retry_in: RETRY }),
            Some(next_test) => Step::WaitUntil(next_test.min(gives_up)),
            None => Step::Send,
        }
    }

    /// Returns a permit for a call that has just passed [`Self::check`]. During a silence, the permit may have to wait.
    pub(in crate::policy) fn issue(&mut self, call: CallIdentity, now: Moment) -> CircuitPermit {
        self.check_for_silence(now);
        let timeout = call.timeout.filter(|_| self.silent_until(&call, now).is_some());
        let Some(timeout) = timeout else { return self.issue_at_once(call, now) };
        let would_wait = self.settings.mode == Mode::Shadow;
        let gives_up = (!would_wait).then(|| now + timeout / 2);
        CircuitPermit { would_wait, gives_up, ..CircuitPermit::new(None, call, now) }
    }

    /// Starts a silence if the gateway has stopped responding. This needs no timer, since a silence matters only when
    /// there is a call to hold back.
    pub(super) fn check_for_silence(&mut self, now: Moment) {
        if self.silence.is_some() || !self.stall.is_silence_check_due(now) {
            return;
        }
        if self.stall.is_silent(&self.traffic, now) || self.is_fleet_silent(now) {
            let ended_by = if self.traffic.has_succeeded() { self.results.next - 1 } else { 0 };
            // A lone replica tests at once, since a new connection may be all that is needed. In a fleet, the replicas
            // spread their tests out at random.
            let others = self.test_interval() * self.silent_peers();
            self.silence = Some(Silence { began: now, ended_by, next_test: now + others.mul_f64(self.jitter.f64()) });
            self.effects.drop_idle_pool = true;
            self.effects.gossip_soon = true;
        }
    }

    /// Records a response to call `number` that is no failure, and ends any silence that it disproves. Call this before
    /// the latency is added to `traffic`, so that it is compared with the earlier ones.
    pub(super) fn break_silence(&mut self, number: u64, was_watched: bool, latency: Duration, now: Moment) {
        self.stall.overtake(number);
        let Some(silence) = self.silence else {
            self.stall.latest_response = now;
            return;
        };
        // A response to an older call usually says nothing about the calls after it. But if one of the silent calls
        // gets a response unusually late, the gateway has only slowed down. No new silence starts for that long again,
        // which gives the breaker time to learn the new latency.
        let has_slowed = was_watched && latency > self.traffic.unusual_latency();
        if has_slowed {
            self.stall.silence_check_at = now + latency;
        }
        if has_slowed || number >= silence.ended_by {
            self.own.answered_again = Some(now);
            self.end_silence(now);
        }
    }

    pub(super) fn end_silence(&mut self, now: Moment) {
        if self.silence.take().is_some() {
            self.stall.latest_response = now;
            self.effects.wake_waiting = true;
            self.effects.gossip_soon = true;
        }
    }

    /// Puts off the next test call, if there is a silence, because a call has just been let through.
    pub(super) fn count_test(&mut self, now: Moment) {
        if let Some(silence) = self.silence {
            let next_test = now + self.test_interval() * (self.silent_peers() + 1);
            self.silence = Some(Silence { next_test, ..silence });
        }
    }

    /// Lets the next test go at once if call `number` was the latest, and failed or was never sent. That way a run of
    /// failures soon opens the circuit.
    pub(super) fn test_ended(&mut self, number: u64, now: Moment) {
        if let Some(silence) = self.silence.as_mut().filter(|_| number + 1 == self.results.next) {
            silence.next_test = now;
            self.effects.wake_waiting = true;
        }
    }

    /// Returns when the next test is due, if the call has to wait for it. When only one or two tenants' calls hang,
    /// other tenants don't wait.
    fn silent_until(&self, call: &CallIdentity, now: Moment) -> Option<Moment> {
        let Silence { next_test, .. } = self.silence?;
        let is_of_others =
            || self.tenants.is_some() && self.stall.few_tenants().is_some_and(|few| !few.contains(&call.tenant_id()));
        let waits = self.settings.wait_on_silence && matches!(self.phase, Phase::Closed) && now < next_test;
        (waits && !is_of_others()).then_some(next_test)
    }

    fn test_interval(&self) -> Duration {
        Duration::from_secs_f64(self.traffic.average * 2.0).max(SHORTEST_GAP)
    }
}
