//! The backoff and the budget for retries. The `delivery` module decides whether a retry is safe at all.

use std::time::Duration;

use smart_default::SmartDefault;

use super::Moment;
use super::health::Statuses;
use super::window::{Window, WindowCounts};

const BUDGET_WINDOW: Duration = Duration::from_secs(10);
/// This many retries in each window are allowed on top of the budget, so that a quiet route can retry too.
const FREE_RETRIES: f64 = 100.0;

#[derive(Clone, Debug, PartialEq, SmartDefault)]
pub struct Settings {
    #[default(3)]
    pub max_attempts: u32,
    #[default(Duration::from_millis(100))]
    pub backoff: Duration,
    #[default(Duration::from_secs(2))]
    pub max_backoff: Duration,
    #[default(0.2)]
    pub budget: f64,
    #[default([502, 503, 504].into_iter().collect())]
    pub statuses: Statuses,
}

/// The state of the call, its caller and its route at the moment when a retry is considered.
#[derive(Clone, Copy, Debug)]
pub struct Conditions {
    pub timeout: Duration,
    pub time_left: Duration,
    pub caller_waits: bool,
    pub circuit_closed: bool,
    pub budget_has_room: bool,
    /// This is a random number from 0 to 1, which scales the backoff.
    pub jitter: f64,
}

/// Returns the wait before the next attempt, or `None` if the conditions rule one out. The wait is at least what the
/// gateway has `asked` for in `Retry-After`.
pub(super) fn backoff(settings: &Settings, call: &Conditions, attempts: u32, asked: Duration) -> Option<Duration> {
    let doubled = settings.backoff.saturating_mul(2u32.saturating_pow(attempts.saturating_sub(1)));
    let wait = doubled.min(settings.max_backoff).mul_f64(call.jitter).max(asked);
    (call.caller_waits && call.circuit_closed && call.budget_has_room && wait <= settings.max_backoff).then_some(wait)
}

/// Limits retries to a share of recent calls, so that they don't multiply the load on a gateway in trouble.
#[derive(Debug, SmartDefault)]
pub struct Budget(#[default(Window::new(BUDGET_WINDOW))] Window);

impl Budget {
    pub fn count_call(&mut self, now: Moment) {
        self.0.add(WindowCounts { calls: 1, events: 0 }, now);
    }

    pub fn count_retry(&mut self, now: Moment) {
        self.0.add(WindowCounts { calls: 0, events: 1 }, now);
    }

    pub fn has_room(&mut self, share: f64, now: Moment) -> bool {
        let WindowCounts { calls, events: retries } = self.0.total(now);
        (retries + 1) as f64 <= share * calls as f64 + FREE_RETRIES
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_budget_is_a_share_of_recent_calls_and_ten_a_second() {
        let mut budget = Budget::default();
        (0..1000).for_each(|_| budget.count_call(Moment::ZERO));
        let mut retries = 0;
        while budget.has_room(0.2, Moment::from_millis(1)) {
            budget.count_retry(Moment::from_millis(1));
            retries += 1;
        }
        assert_eq!(retries, 300);
        assert!(budget.has_room(0.2, Moment::from_millis(10_500)));
    }
}
