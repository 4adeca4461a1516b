//! The breaker's data, and the methods that report on it.

use std::time::Duration;

use smart_default::SmartDefault;

use super::fleet::{FleetView, Observations};
use super::{
    Auto, Blocked, Change, Effects, Evidence, FailedKeys, Mode, OngoingOutage, RecentResults, Settings, SlowCalls,
    Stall, State, Tenants, Thresholds, TrafficStats,
};
use crate::policy::Moment;

/// The longest that callers are told to stay away during a hold, since an operator may lift it at any time.
const HELD_RETRY: Duration = Duration::from_secs(10);

/// The breaker's internal state. [`State`] is the simpler view of it that users see.
#[derive(Clone, Copy, Debug)]
pub(super) enum Phase {
    /// Calls go through.
    Closed,
    /// Calls are blocked until the cooldown ends.
    Open { until: Moment },
    /// Probes go through one at a time. `latest_call` is the time of the latest arrival, even a blocked one.
    HalfOpen { successes: u32, latest_probe: Option<Probe>, latest_call: Moment },
    /// The circuit stays open or closed whatever the calls' results are.
    Held(Hold),
}

/// A circuit forced open or closed, by an operator or by a hold that the configuration plans.
#[derive(Clone, Copy, Debug)]
pub struct Hold {
    pub open: bool,
    /// When the hold ends. With `None`, it lasts until it is lifted.
    pub until: Option<Moment>,
}

/// A probe that has been admitted and has no result yet.
#[derive(Clone, Copy, Debug)]
pub(super) struct Probe {
    pub number: u64,
    pub sent: Moment,
    /// When another probe may go out, even if this one still has no result.
    pub overdue: Moment,
}

/// One route's circuit breaker. It reads no clock, so its methods take the time as `now`.
///
/// For each call, use these methods in this order. [`Admission`](crate::policy::admission::Admission) wraps steps 1, 2,
/// 3 and 6, and applies the limit on calls in flight too.
///
/// 1. [`arrive`](Self::arrive), before the request's body is read.
/// 2. [`admit`](Self::admit), which returns a [`CircuitPermit`].
/// 3. [`proceed`](Self::proceed), repeatedly, while the permit [must wait](super::CircuitPermit::must_wait).
/// 4. [`confirm`](Self::confirm) after connecting, and [`may_retry`](Self::may_retry) before each further attempt.
/// 5. [`response_began`](Self::response_began) and [`response_flows`](Self::response_flows), if the response
///    streams.
/// 6. [`finish`](Self::finish), once for every permit.
///
/// After each step, act on [`take_changes`](Self::take_changes) and [`take_effects`](Self::take_effects), and set a
/// timer to call [`advance`](Self::advance) at [`next_deadline`](Self::next_deadline).
///
/// In a fleet, each gossip round calls [`report`](Self::report) and then [`hear`](Self::hear). A replica that has just
/// started calls [`join`](Self::join) in place of its first `hear`.
///
/// [`CircuitPermit`]: super::CircuitPermit
#[derive(Debug, SmartDefault)]
pub struct Breaker {
    pub(super) settings: Settings,
    #[default(Phase::Closed)]
    pub(super) phase: Phase,
    /// The number of the first call since the last change of state. Earlier calls' results can't change the state.
    pub(super) first_current_call: u64,
    #[default(Evidence::new(&Settings::default()))]
    pub(super) evidence: Evidence,
    /// The present outage. It is out of date while the circuit is closed or held.
    pub(super) outage: OngoingOutage,
    pub(super) results: RecentResults,
    pub(super) traffic: TrafficStats,
    pub(super) stall: Stall,
    pub(super) silence: Option<Silence>,
    pub(super) slow_calls: SlowCalls,
    pub(super) failed_keys: FailedKeys,
    /// The last sign of calls that would make good probes: a success while the circuit was closed, or since then the
    /// arrival of a call whose key and tenant aren't known to be failing.
    pub(super) latest_fresh_call: Option<Moment>,
    /// The tenants' own circuits. This is `None` until a call names a tenant.
    pub(super) tenants: Option<Box<Tenants>>,
    pub(super) own: Observations,
    /// The state of the gossip. This is `None` while no replica has anything to report on the route.
    pub(super) fleet: Option<Box<FleetView>>,
    /// The requests that [`Self::take_effects`] has yet to return.
    pub(super) effects: Effects,
    #[default(fastrand::Rng::with_seed(0))]
    pub(super) jitter: fastrand::Rng,
    /// The changes of state that [`Self::take_changes`] has yet to return.
    pub(super) changes: Vec<Change>,
}

/// A period in which the gateway seems to hang, so that new calls wait unsent.
#[derive(Clone, Copy, Debug)]
pub(super) struct Silence {
    pub began: Moment,
    /// The lowest call number whose response ends the silence. Earlier calls may have got through before the hang.
    pub ended_by: u64,
    /// When the next call goes out to test the gateway.
    pub next_test: Moment,
}

impl Breaker {
    /// Creates a closed breaker. `seed` decides its random jitter.
    pub fn new(settings: Settings, seed: u64) -> Self {
        Self { evidence: Evidence::new(&settings), settings, jitter: fastrand::Rng::with_seed(seed), ..Self::default() }
    }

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

    /// Returns the refusal that the route's circuit gives every call now, if any. In shadow mode only a hold blocks.
    pub fn blocked(&self, now: Moment) -> Option<Blocked> {
        let wait = self.next_probe_in(now);
        let retry_in = match self.phase {
            Phase::Held(Hold { open: true, .. }) => wait.map_or(HELD_RETRY, |wait| wait.min(HELD_RETRY)),
            _ => wait.filter(|_| self.settings.mode == Mode::Enforce)?,
        };
        Some(Blocked { retry_in })
    }

    /// Returns how long it is until a call can go through. Returns `None` if one can now, or if a hold has no end.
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

    /// Returns the thresholds in force, with each `auto` setting replaced by the value fitted to the traffic.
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

    /// Returns the number of calls in the `failure_rate` window, and the number of those that failed.
    pub fn window(&mut self, now: Moment) -> (u64, u64) {
        let total = self.evidence.window.total(now);
        (total.calls, total.events)
    }
}
