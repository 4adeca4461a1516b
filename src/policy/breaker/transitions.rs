//! How a breaker changes state: through calls' results, the passing of time, a reload or an operator's command.

use std::time::Duration;

use super::blame::Blame;
use super::cooldown::FORGET_AFTER;
use super::{
    Auto, Breaker, CallIdentity, CallResult, Change, Control, Effects, Evidence, FailedKeys, Hold, OngoingOutage,
    Phase, Reason, Settings, Stall, State, TrafficStats,
};
use crate::policy::Moment;
use crate::policy::health::CallOutcome;
use crate::policy::window::Window;

/// The largest share by which a cooldown is randomly lengthened, so that replicas don't all probe at once.
const JITTER: f64 = 0.1;
/// The calls a second from which a failure doesn't bring gossip forward. Such a busy replica opens by itself before the
/// fleet could help.
const BUSY_RATE: f64 = 200.0;
/// A probe that takes longer than this to fail has hung, and the time it took comes off the next `auto` cooldown.
const HUNG_PROBE: Duration = Duration::from_secs(1);

impl Breaker {
    /// Makes the changes that are due by `now`, such as the end of a cooldown. Each is dated when it was due.
    pub fn advance(&mut self, now: Moment) {
        while let Some(due) = self.next_deadline().filter(|&due| due <= now) {
            if self.slow_call_due() == Some(due) {
                self.fail_slow_call(due);
                continue;
            }
            match self.phase {
                Phase::Closed => {
                    if let Some(waited) = self.stall.check(&self.traffic, due).filter(|_| !self.is_tenants_stall(due)) {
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

    /// Returns when [`Self::advance`] next has something to do.
    pub fn next_deadline(&self) -> Option<Moment> {
        let of_phase = match self.phase {
            Phase::Closed => self.stall.check_at,
            Phase::Open { until } => Some(until.max(self.turn_to_probe())),
            Phase::HalfOpen { latest_call, .. } => Some(latest_call + FORGET_AFTER),
            Phase::Held(hold) => hold.until,
        };
        of_phase.into_iter().chain(self.slow_call_due()).min()
    }

    /// Applies new settings and keeps the state. A running cooldown is cut to fit the new `max_cooldown`.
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

    /// Forgets what was learned about the old upstream, and closes the circuit unless it is held.
    pub fn change_upstream(&mut self, now: Moment) {
        self.traffic = TrafficStats::default();
        self.own = Default::default();
        self.leave_fleet();
        if self.hold().is_none() {
            self.start_afresh(Reason::UpstreamChanged, now);
        }
    }

    /// Applies an operator's command. A forced state with no `duration` lasts until the next command.
    pub fn control(&mut self, control: Control, duration: Option<Duration>, now: Moment) {
        let until = duration.map(|duration| now + duration);
        let hold = (control != Control::Reset).then_some(Hold { open: control == Control::ForceOpen, until });
        self.set_hold(hold, Reason::Control(control, duration), now);
    }

    /// Starts a hold. With `None`, closes the circuit and forgets its failures instead.
    pub fn set_hold(&mut self, hold: Option<Hold>, reason: Reason, now: Moment) {
        self.advance(now);
        match hold {
            Some(hold) => self.enter(Phase::Held(hold), reason, now),
            None => self.start_afresh(reason, now),
        }
    }

    /// Changes when the present hold ends. Holds end at a time of day, which can shift against the breaker's clock.
    pub fn move_hold_end(&mut self, until: Option<Moment>) {
        if let Phase::Held(hold) = &mut self.phase {
            hold.until = until;
        }
    }

    /// Returns the changes of state since this method was last called.
    pub fn take_changes(&mut self) -> Vec<Change> {
        std::mem::take(&mut self.changes)
    }

    /// Returns what the breaker has asked its owner to do since this method was last called.
    pub fn take_effects(&mut self) -> Effects {
        let effects = std::mem::take(&mut self.effects);
        Effects { gossip_soon: effects.gossip_soon && self.settings.shared, ..effects }
    }

    /// Counts the result of call `number`, which was admitted at `sent`, and changes the state if that is called for. A
    /// failure that is blamed on one request or one tenant is kept from opening the route's circuit, as `blame`
    /// describes.
    pub(super) fn count(&mut self, number: u64, call: &CallIdentity, sent: Moment, result: CallResult, now: Moment) {
        if number < self.first_current_call {
            return self.results.mark(number, result.outcome);
        }
        let outcome = match (self.blame(call, sent, result, now), self.phase) {
            (Blame::Request, Phase::Closed) => {
                self.results.mark(number, CallOutcome::Ignored);
                if let Some(reason) = self.evidence.count_repeat(&self.settings) {
                    self.open(reason, result.retry_after, now);
                }
                return;
            }
            (Blame::Tenant, Phase::Closed) => CallOutcome::Ignored,
            (blame, _) if result.outcome == CallOutcome::Failure => {
                self.own.count_failure(sent, if let Blame::Gateway(cause) = blame { cause } else { 0 });
                self.effects.gossip_soon |= self.traffic.rate() < BUSY_RATE;
                CallOutcome::Failure
            }
            _ => result.outcome,
        };
        if outcome == CallOutcome::Success {
            self.own.count_success(sent);
        }
        self.results.mark(number, outcome);
        self.apply_result(number, sent, CallResult { outcome, ..result }, now);
        if outcome == CallOutcome::Failure || self.state() != State::Closed {
            self.judge_with_fleet(now);
        }
    }

    /// Applies a result to the present phase: it may open a closed circuit, and reopen or close a half-open one.
    fn apply_result(&mut self, number: u64, sent: Moment, result: CallResult, now: Moment) {
        let CallResult { outcome, retry_after, .. } = result;
        match &mut self.phase {
            Phase::Closed => {
                self.evidence.count(number, outcome, now);
                if let Some(reason) = self.reason_to_open(number, outcome, now) {
                    self.open(reason, retry_after, now);
                }
            }
            // A later probe has succeeded, so this one failed because of trouble that is over.
            Phase::HalfOpen { .. } if outcome == CallOutcome::Failure && self.results.is_overtaken(number) => {}
            Phase::HalfOpen { .. } if outcome == CallOutcome::Failure => {
                self.outage.count_failure();
                self.open(Reason::ProbeFailed, retry_after, now);
            }
            Phase::HalfOpen { successes, latest_probe, .. } => {
                latest_probe.take_if(|probe| probe.number == number);
                if outcome == CallOutcome::Success {
                    self.outage.count_success();
                    self.effects.gossip_soon = true;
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

    /// Returns why a closed circuit should open after this result, if it should.
    fn reason_to_open(&mut self, number: u64, outcome: CallOutcome, now: Moment) -> Option<Reason> {
        let of_run = match (outcome, self.settings.consecutive_failures) {
            (CallOutcome::Failure, Auto::Exactly(limit)) => self.evidence.too_long_a_run(limit),
            (CallOutcome::Failure, Auto::Fitted) => self.results.judge(number, self.traffic.rate()),
            // A success can open the circuit too, by bringing the window up to `min_calls`.
            (CallOutcome::Success, _) => None,
            (CallOutcome::Ignored | CallOutcome::Blocked, _) => return None,
        };
        of_run.or_else(|| self.evidence.too_high_a_rate(&self.settings, &self.results, now))
    }

    /// Counts the oldest waiting call as a failure, because it has outlasted a fixed `slow_call`.
    fn fail_slow_call(&mut self, now: Moment) {
        let Some((number, (sent, call))) = self.slow_calls.take_oldest_as_overdue() else { return };
        let earlier_changes = self.changes.len();
        self.count(number, &call, sent, CallOutcome::Failure.into(), now);
        // Every caller may be getting a 200, so the reason must tell the operator that slow calls were counted.
        if let Some(Change { reason, .. }) = self.changes.get_mut(earlier_changes)
            && let (Reason::FailuresInARow { failures, .. }, Some(Auto::Exactly(limit))) =
                (*reason, self.settings.slow_call)
        {
            *reason = Reason::SlowCalls { failures_in_a_row: failures, limit };
        }
    }

    /// Returns when the oldest waiting call will outlast a fixed `slow_call`.
    fn slow_call_due(&self) -> Option<Moment> {
        let Some(Auto::Exactly(limit)) = self.settings.slow_call else { return None };
        Some(self.slow_calls.oldest_since()? + limit)
    }

    /// Returns the cooldown that applies now, without jitter. For a closed circuit, that is an outage's first one.
    pub(super) fn cooldown(&self, now: Moment) -> Duration {
        self.cooldown_less(Duration::ZERO, now)
    }

    /// Returns the cooldown less the time for which the gateway has already `rested`. That time comes off before
    /// `max_cooldown` applies, or else every call on a quiet route would be a probe into a hung gateway.
    fn cooldown_less(&self, rested: Duration, now: Moment) -> Duration {
        let is_in_outage = matches!(self.phase, Phase::Open { .. } | Phase::HalfOpen { .. });
        let outage = if is_in_outage { self.outage } else { OngoingOutage::beginning(now, &self.traffic) };
        let rate = self.fleet_rate(outage.rate(&self.traffic, now));
        outage.uncapped(&self.settings, &self.traffic, rate, now).saturating_sub(rested).min(self.settings.max_cooldown)
    }

    /// Returns `max_cooldown` with the most jitter added.
    pub(super) fn longest_cooldown(&self) -> Duration {
        self.settings.max_cooldown.mul_f64(1.0 + JITTER)
    }

    /// Opens the circuit for one cooldown. `retry_after` is the pause that the failed response asked for, if any.
    pub(super) fn open(&mut self, reason: Reason, retry_after: Option<Duration>, now: Moment) {
        if self.state() == State::Closed {
            self.outage = OngoingOutage::beginning(now, &self.traffic);
            self.own.well_at = self.own.success;
            if let Reason::Stall { waited } = reason {
                self.outage.has_lasted(waited, now);
            }
        }
        let retry_after = retry_after.filter(|_| self.outage.honours_retry_after(&self.settings));
        // The gateway got no new calls while the latest probe hung, so that time counts as cooldown.
        let rested = match (self.phase, self.settings.cooldown) {
            (Phase::HalfOpen { latest_probe: Some(probe), .. }, Auto::Fitted) => {
                Some(now.saturating_sub(probe.sent)).filter(|&waited| waited > HUNG_PROBE).unwrap_or_default()
            }
            _ => Duration::ZERO,
        };
        let asked = retry_after.unwrap_or_default().min(self.settings.max_cooldown);
        let cooldown = self.cooldown_less(rested, now).max(asked);
        let until = now + cooldown + cooldown.mul_f64(JITTER * self.jitter.f64());
        self.own.rest_until = until;
        self.enter(Phase::Open { until }, reason, now);
    }

    /// Closes the circuit, and forgets the outage's failures so that they can't open it again.
    pub(super) fn close(&mut self, reason: Reason, now: Moment) {
        self.own.failures = None;
        if let Some(fleet) = &mut self.fleet {
            fleet.turn = Moment::ZERO;
            fleet.joined = None;
        }
        self.evidence = Evidence::new(&self.settings);
        self.results.forget_outage();
        self.enter(Phase::Closed, reason, now);
    }

    /// Closes the circuit, and also forgets earlier results, failed keys and tenants.
    fn start_afresh(&mut self, reason: Reason, now: Moment) {
        self.results.forget_all();
        self.failed_keys = FailedKeys::default();
        self.tenants = None;
        self.close(reason, now);
    }

    /// Moves to `phase` and records the change. The calls in flight can no longer change the state.
    pub(super) fn enter(&mut self, phase: Phase, reason: Reason, at: Moment) {
        let from = self.state();
        self.phase = phase;
        self.first_current_call = self.results.next;
        self.end_silence(at);
        self.effects.gossip_soon = true;
        self.stall = Stall::default();
        self.changes.push(Change { from, to: self.state(), at, reason });
    }
}
