//! What moves a breaker from state to state: results, time and operators.

use std::time::Duration;

use super::blame::Blame;
use super::{
    Auto, Breaker, CallIdentity, CallResult, Change, Control, Effects, Evidence, FailedKeys, Hold, Outage, Phase,
    Reason, Settings, Stall, State, Traffic,
};
use crate::policy::Moment;
use crate::policy::health::CallOutcome;
use crate::policy::window::Window;

/// A half-open circuit that sees no call for this long closes: its evidence is too old to act on.
pub(super) const FORGET_AFTER: Duration = Duration::from_secs(300);
/// Spreads the probes of replicas that opened together.
const JITTER: f64 = 0.1;
/// With this many calls a second, a replica has judged by itself before the fleet could help.
const BUSY: f64 = 200.0;
const HUNG_PROBE: Duration = Duration::from_secs(1);

impl Breaker {
    /// Makes the changes that time alone brings, each at the moment when it was due.
    pub fn advance(&mut self, now: Moment) {
        while let Some(due) = self.next_deadline().filter(|&due| due <= now) {
            if self.slow_call_due() == Some(due) {
                self.fail_slow_call(due);
                continue;
            }
            match self.phase {
                Phase::Closed => {
                    if let Some(waited) = self.stall.look(&self.traffic, due).filter(|_| !self.is_tenants_stall(due)) {
                        self.open(Reason::Stall { waited }, None, due);
                    }
                }
                Phase::Open { .. } => {
                    let phase = Phase::HalfOpen { successes: 0, latest_probe: None, latest_call: due };
                    self.enter(phase, Reason::CooldownEnded, due);
                }
                Phase::HalfOpen { .. } => self.close(Reason::NoCalls, due),
                Phase::Held(_) => self.start_afresh(Reason::HoldEnded, due),
            }
        }
    }

    /// When [`Self::advance`] next has something to do.
    pub fn next_deadline(&self) -> Option<Moment> {
        let of_phase = match self.phase {
            Phase::Closed => self.stall.look_at(),
            Phase::Open { until } => Some(until.max(self.turn_to_probe())),
            Phase::HalfOpen { latest_call, .. } => Some(latest_call + FORGET_AFTER),
            Phase::Held(hold) => hold.until,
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
            self.end_silence(now);
        }
        if !settings.shared {
            self.fleet = None;
        }
        self.effects.wake_waiting |= self.is_silent();
        if let Phase::Open { until } = &mut self.phase {
            *until = (*until).min(now + settings.max_cooldown.mul_f64(1.0 + JITTER));
        }
        self.settings = settings;
    }

    /// Forgets what it has seen, which was of another upstream.
    pub fn change_upstream(&mut self, now: Moment) {
        self.traffic = Traffic::default();
        (self.own, self.fleet) = Default::default();
        if self.hold().is_none() {
            self.start_afresh(Reason::UpstreamChanged, now);
        }
    }

    /// A hold with no `duration` lasts until the next control.
    pub fn control(&mut self, control: Control, duration: Option<Duration>, now: Moment) {
        let until = duration.map(|duration| now + duration);
        let hold = (control != Control::Reset).then_some(Hold { open: control == Control::ForceOpen, until });
        self.set_hold(hold, Reason::Control(control, duration), now);
    }

    /// With none, the circuit closes and forgets what it has seen.
    pub fn set_hold(&mut self, hold: Option<Hold>, reason: Reason, now: Moment) {
        self.advance(now);
        match hold {
            Some(hold) => self.enter(Phase::Held(hold), reason, now),
            None => self.start_afresh(reason, now),
        }
    }

    /// For a hold that ends by another clock than the breaker's.
    pub fn move_hold_end(&mut self, until: Option<Moment>) {
        if let Phase::Held(hold) = &mut self.phase {
            hold.until = until;
        }
    }

    /// The changes of state since this was last asked.
    pub fn take_changes(&mut self) -> Vec<Change> {
        std::mem::take(&mut self.changes)
    }

    /// What the breaker has asked for since this was last asked.
    pub fn take_effects(&mut self) -> Effects {
        let effects = std::mem::take(&mut self.effects);
        Effects { exchange: effects.exchange && self.settings.shared, ..effects }
    }

    pub(super) fn count(&mut self, number: u64, call: &CallIdentity, sent: Moment, result: CallResult, now: Moment) {
        if number < self.first_current_ticket {
            return self.history.mark(number, result.outcome);
        }
        let outcome = match (self.blame(call, sent, result, now), self.phase) {
            (Blame::Request, Phase::Closed) => {
                self.history.mark(number, CallOutcome::Ignored);
                if let Some(reason) = self.evidence.count_repeat(&self.settings) {
                    self.open(reason, result.retry_after, now);
                }
                return;
            }
            (Blame::Tenant, Phase::Closed) => CallOutcome::Ignored,
            (blame, _) if result.outcome == CallOutcome::Failure => {
                self.own.count_failure(sent, if let Blame::Gateway(cause) = blame { cause } else { 0 });
                self.effects.exchange |= self.traffic.rate() < BUSY;
                CallOutcome::Failure
            }
            _ => result.outcome,
        };
        if outcome == CallOutcome::Success {
            self.own.count_success(sent);
        }
        self.history.mark(number, outcome);
        self.move_on(number, sent, CallResult { outcome, ..result }, now);
        if outcome == CallOutcome::Failure || self.state() != State::Closed {
            self.judge_with_fleet(now);
        }
    }

    fn move_on(&mut self, number: u64, sent: Moment, CallResult { outcome, retry_after, .. }: CallResult, now: Moment) {
        match &mut self.phase {
            Phase::Closed => {
                self.evidence.count(number, outcome, now);
                if let Some(reason) = self.reason_to_open(number, outcome, now) {
                    self.open(reason, retry_after, now);
                }
            }
            // It hung before the recovery.
            Phase::HalfOpen { .. } if outcome == CallOutcome::Failure && self.history.is_overtaken(number) => {}
            Phase::HalfOpen { .. } if outcome == CallOutcome::Failure => {
                self.outage.count_failure();
                self.open(Reason::ProbeFailed, retry_after, now);
            }
            Phase::HalfOpen { successes, latest_probe, .. } => {
                latest_probe.take_if(|probe| probe.number == number);
                if outcome == CallOutcome::Success {
                    self.outage.count_success();
                    self.effects.exchange = true;
                    *successes += 1;
                    if *successes >= self.settings.successes_to_close {
                        let reason = Reason::ProbesSucceeded(*successes);
                        self.close(reason, now);
                        self.own.recovered = Some(sent);
                    }
                }
            }
            Phase::Open { .. } | Phase::Held(_) => {}
        }
    }

    fn reason_to_open(&mut self, number: u64, outcome: CallOutcome, now: Moment) -> Option<Reason> {
        let Self { evidence, settings, history, traffic, .. } = self;
        match outcome {
            CallOutcome::Failure => (evidence.too_long_a_run(number, settings, history, traffic))
                .or_else(|| evidence.too_high_a_rate(settings, history, now)),
            // It may be the call that fills the window.
            CallOutcome::Success => evidence.too_high_a_rate(settings, history, now),
            CallOutcome::Ignored | CallOutcome::Blocked => None,
        }
    }

    fn fail_slow_call(&mut self, now: Moment) {
        let (Some((number, sent, call)), earlier_changes) =
            (self.slow_calls.take_oldest_as_overdue(), self.changes.len())
        else {
            return;
        };
        self.count(number, &call, sent, CallOutcome::Failure.into(), now);
        // Every caller may be getting a 200, so "failures" alone would puzzle an operator.
        if let Some(Change { reason, .. }) = self.changes.get_mut(earlier_changes)
            && let (Reason::FailuresInARow { failures, .. }, Some(Auto::Exactly(limit))) =
                (*reason, self.settings.slow_call)
        {
            *reason = Reason::SlowCalls { failures_in_a_row: failures, limit };
        }
    }

    fn slow_call_due(&self) -> Option<Moment> {
        let Some(Auto::Exactly(limit)) = self.settings.slow_call else { return None };
        Some(self.slow_calls.oldest_since()? + limit)
    }

    pub(super) fn cooldown(&self, now: Moment) -> Duration {
        self.cooldown_less(Duration::ZERO, now)
    }

    /// Taken off before the cap, or on a quiet route every call would be a probe into a hang.
    fn cooldown_less(&self, rested: Duration, now: Moment) -> Duration {
        let outage = if let Phase::Closed | Phase::Held(_) = self.phase {
            Outage::beginning(now, &self.traffic)
        } else {
            self.outage
        };
        let rate = self.pooled_rate(outage.rate(&self.traffic, now));
        outage.uncapped(&self.settings, &self.traffic, rate, now).saturating_sub(rested).min(self.settings.max_cooldown)
    }

    pub(super) fn longest_cooldown(&self) -> Duration {
        self.settings.max_cooldown.mul_f64(1.0 + JITTER)
    }

    pub(super) fn open(&mut self, reason: Reason, retry_after: Option<Duration>, now: Moment) {
        if self.state() == State::Closed {
            self.outage = Outage::beginning(now, &self.traffic);
            self.own.begin_outage();
            if let Reason::Stall { waited } = reason {
                self.outage.has_lasted(waited, now);
            }
        }
        let retry_after = retry_after.filter(|_| self.outage.heeds_retry_after(&self.settings));
        // The gateway has had its peace while the latest probe hung.
        let rested = match (self.phase, self.settings.cooldown) {
            (Phase::HalfOpen { latest_probe: Some(probe), .. }, Auto::Fitted) => {
                Some(now.saturating_sub(probe.sent)).filter(|&waited| waited > HUNG_PROBE).unwrap_or_default()
            }
            _ => Duration::ZERO,
        };
        let cooldown =
            self.cooldown_less(rested, now).max(retry_after.unwrap_or_default().min(self.settings.max_cooldown));
        let until = now + cooldown + cooldown.mul_f64(JITTER * self.jitter.f64());
        self.own.rest_until = until;
        self.enter(Phase::Open { until }, reason, now);
    }

    pub(super) fn close(&mut self, reason: Reason, now: Moment) {
        self.own.forget_failures();
        self.leave_outage();
        self.evidence = Evidence::new(&self.settings);
        self.history.forget_outage();
        self.enter(Phase::Closed, reason, now);
    }

    fn start_afresh(&mut self, reason: Reason, now: Moment) {
        self.history.forget_all();
        (self.failed_keys, self.tenants) = (FailedKeys::default(), None);
        self.close(reason, now);
    }

    pub(super) fn enter(&mut self, phase: Phase, reason: Reason, at: Moment) {
        let from = self.state();
        self.phase = phase;
        self.first_current_ticket = self.history.next();
        self.end_silence(at);
        self.effects.exchange = true;
        self.stall = Stall::default();
        self.changes.push(Change { from, to: self.state(), at, reason });
    }
}
