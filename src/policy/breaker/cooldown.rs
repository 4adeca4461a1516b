//! How long to wait before the next probe.

use std::time::Duration;

use super::{Auto, Settings, Traffic};
use crate::policy::Moment;

/// After a probe has succeeded, the cooldown climbs back to its whole length over this many failed ones.
const STEPS_BACK: u32 = 5;

/// From a circuit's opening to its closing.
#[derive(Clone, Copy, Debug, Default)]
pub struct Outage {
    began: Moment,
    failed_probes: u32,
    failed_since_a_success: Option<u32>,
}

impl Outage {
    pub fn beginning(began: Moment) -> Self {
        Self { began, ..Self::default() }
    }

    pub fn count_success(&mut self) {
        self.failed_since_a_success = Some(0);
    }

    pub fn count_failure(&mut self) {
        self.failed_probes = self.failed_probes.saturating_add(1);
        self.failed_since_a_success = self.failed_since_a_success.map(|failed| (failed + 1).min(STEPS_BACK));
    }

    pub fn cooldown(&self, settings: &Settings, traffic: &Traffic, now: Moment) -> Duration {
        let cooldown = match settings.cooldown {
            Auto::Exactly(cooldown) => cooldown.saturating_mul(2u32.saturating_pow(self.failed_probes)),
            Auto::Fitted => Duration::from_millis((self.fitted_seconds(traffic, now) * 1000.0) as u64),
        };
        cooldown.min(settings.max_cooldown)
    }

    /// If the outage lasts as long again as it has (and 5 s), a cooldown of c costs (age + 5) / c probes, and after the
    /// recovery blocks rate x c / 2 calls. The sum is least at the square root below.
    fn fitted_seconds(&self, traffic: &Traffic, now: Moment) -> f64 {
        let age = now.saturating_sub(self.began).as_secs_f64();
        let balanced = 2.0 * (age + 5.0) / traffic.rate();
        // However busy the route, a gateway that is down gets some peace.
        let whole = balanced.max(0.25 + age / 100.0).sqrt();
        // A success shows that the outage is partial, and then every moment of waiting refuses payments.
        let share = self.failed_since_a_success.map_or(1.0, |failed| f64::from(failed.max(1)) / f64::from(STEPS_BACK));
        // Were many probes out at once, a quick failure among them would always beat the slow successes.
        (whole * share).max(traffic.average_success() / 2.0)
    }
}
