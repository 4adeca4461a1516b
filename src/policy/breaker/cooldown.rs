//! Works out how long an open circuit waits before its next probe. Probing often wastes payments on a gateway that is
//! down, and probing seldom blocks payments after it has recovered.

use std::time::Duration;

use super::{Auto, Settings, TrafficStats};
use crate::policy::Moment;

/// A half-open circuit or a tenant's circuit closes after this long with no call, as its evidence is then too old.
pub const FORGET_AFTER: Duration = Duration::from_secs(300);
/// After a probe has succeeded, the cooldown climbs back to its full length over this many failed probes.
const STEPS_BACK: u32 = 5;
/// An outage's first `auto` cooldown is the time in which this many calls arrive.
const FIRST_CALLS: f64 = 5.0;
/// The lower bound on that first cooldown, in seconds.
const FIRST_SECONDS: f64 = 0.1;

/// What the cooldown depends on, from when a circuit opens until it closes.
#[derive(Clone, Copy, Debug, Default)]
pub struct OngoingOutage {
    pub began: Moment,
    /// How long the gateway had already been in trouble when the circuit opened.
    head_start: Duration,
    /// How many calls had arrived on the route when the circuit opened.
    arrived: usize,
    failed_probes: u32,
    /// How many probes have failed since one succeeded, up to [`STEPS_BACK`]. This is `None` if none has succeeded.
    failed_since_a_success: Option<u32>,
}

impl OngoingOutage {
    pub fn beginning(began: Moment, traffic: &TrafficStats) -> Self {
        Self { began, arrived: traffic.arrived, ..Self::default() }
    }

    /// Returns the calls a second: the present rate, or the average over the outage if that is higher. So a chance lull
    /// among the latest few calls doesn't lengthen a cooldown.
    pub fn rate(&self, traffic: &TrafficStats, now: Moment) -> f64 {
        let seconds = now.saturating_sub(self.began).as_secs_f64().max(1.0);
        traffic.rate().max(traffic.arrived.saturating_sub(self.arrived) as f64 / seconds)
    }

    /// Records that the trouble began at least `time` before `now`, which may be before the circuit opened.
    pub fn has_lasted(&mut self, time: Duration, now: Moment) {
        self.head_start = self.head_start.max(time.saturating_sub(now.saturating_sub(self.began)));
    }

    /// Returns whether a `Retry-After` may lengthen the cooldown. With `auto`, only a failed probe's does: the failures
    /// that opened the circuit may all be one batch, whose `Retry-After` isn't meant for other calls.
    pub fn honours_retry_after(&self, settings: &Settings) -> bool {
        settings.cooldown != Auto::Fitted || self.failed_probes > 0
    }

    pub fn count_success(&mut self) {
        self.failed_since_a_success = Some(0);
    }

    pub fn count_failure(&mut self) {
        self.failed_probes = self.failed_probes.saturating_add(1);
        self.failed_since_a_success = self.failed_since_a_success.map(|failed| (failed + 1).min(STEPS_BACK));
    }

    /// Returns the cooldown at this replica's present rate of calls, up to `max_cooldown`. Tenants' circuits use it.
    pub fn cooldown(&self, settings: &Settings, traffic: &TrafficStats, now: Moment) -> Duration {
        self.uncapped(settings, traffic, traffic.rate(), now).min(settings.max_cooldown)
    }

    /// Returns the cooldown at `rate` calls a second, before `max_cooldown` applies. A fixed one doubles with each
    /// failed probe.
    pub fn uncapped(&self, settings: &Settings, traffic: &TrafficStats, rate: f64, now: Moment) -> Duration {
        match settings.cooldown {
            Auto::Exactly(cooldown) => cooldown.saturating_mul(2u32.saturating_pow(self.failed_probes)),
            Auto::Fitted => Duration::from_millis((self.fitted_seconds(traffic, rate, now) * 1000.0) as u64),
        }
    }

    /// Returns the `auto` cooldown in seconds.
    ///
    /// Suppose that the outage lasts as long again as its age (5 s at least). A cooldown of c then wastes age / c
    /// probes, and blocks rate × c / 2 calls after the recovery. The sum is least when c = √(2 × age / rate).
    fn fitted_seconds(&self, traffic: &TrafficStats, rate: f64, now: Moment) -> f64 {
        let age = (now.saturating_sub(self.began) + self.head_start).as_secs_f64();
        let balanced = 2.0 * age.max(5.0) / rate;
        // However busy the route is, this ceiling is at least 0.5 s, rising to 2.6 s after ten minutes.
        let whole = balanced.max(0.25).max(age * 0.01125).sqrt();
        // Most trouble is over in a moment, so the first cooldowns stay below the ceiling.
        let early = (FIRST_CALLS / rate).max(FIRST_SECONDS).max(age / 2.0);
        // A successful probe shows a partial outage, in which waiting refuses good payments, so the ceiling drops.
        let share = self.failed_since_a_success.map_or(1.0, |failed| f64::from(failed.max(1)) / f64::from(STEPS_BACK));
        // Half the usual latency is the minimum. With many probes out at once, a quick failure would always reopen the
        // circuit before the slow successes came back.
        (whole * share).min(early).max(traffic.average / 2.0)
    }
}
