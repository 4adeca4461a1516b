//! What a route's traffic is usually like: how often calls come, and how long a success takes.

use std::time::Duration;

use crate::policy::Moment;

/// Few, so that a burst on a quiet route is seen as the burst that it is.
const ARRIVALS: usize = 5;
/// The slowest success fades by half in 200 successes.
const FADE: f64 = 0.99654;
/// A route may have a slow batch now and then, with any number of quick calls in between.
const REMEMBER_FALSE_ALARM: Duration = Duration::from_secs(3600);
const SUCCESSES_TO_KNOW: u32 = 10;
const SUCCESSES_AVERAGED: u32 = 32;

#[derive(Debug, Default)]
pub struct Traffic {
    /// A ring, in which `arrived % ARRIVALS` is the next place.
    arrivals: [Moment; ARRIVALS],
    arrived: usize,
    successes: u32,
    /// In seconds.
    slowest: f64,
    average: f64,
    /// The wait of a call that succeeded after the circuit had opened, and until when `slowest` stays that high.
    false_alarm: (f64, Moment),
}

impl Traffic {
    pub fn count_arrival(&mut self, now: Moment) {
        self.arrivals[self.arrived % ARRIVALS] = now;
        self.arrived += 1;
    }

    /// Calls a second, blocked ones included.
    pub fn rate(&self) -> f64 {
        let known = self.arrived.min(ARRIVALS);
        if known < 2 {
            return 1.0;
        }
        let (oldest, newest) =
            (self.arrivals[(self.arrived - known) % ARRIVALS], self.arrivals[(self.arrived - 1) % ARRIVALS]);
        ((known - 1) as f64 / newest.saturating_sub(oldest).as_secs_f64()).clamp(0.001, 10_000.0)
    }

    pub fn count_success(&mut self, latency: Duration, now: Moment) {
        let latency = latency.as_secs_f64();
        self.successes = (self.successes + 1).min(SUCCESSES_AVERAGED);
        self.slowest = latency.max(self.slowest * FADE).max(self.false_alarm_at(now));
        self.average += (latency - self.average) / f64::from(self.successes);
    }

    pub fn count_false_alarm(&mut self, latency: Duration, now: Moment) {
        self.false_alarm = (latency.as_secs_f64().max(self.false_alarm_at(now)), now + REMEMBER_FALSE_ALARM);
    }

    fn false_alarm_at(&self, now: Moment) -> f64 {
        let (latency, until) = self.false_alarm;
        if now < until { latency } else { 0.0 }
    }

    pub fn knows_latency(&self) -> bool {
        self.successes >= SUCCESSES_TO_KNOW
    }

    /// In seconds. Unlike a percentile, it takes in a slower gateway with the first slow success.
    pub fn slowest_success(&self) -> f64 {
        self.slowest
    }

    /// In seconds.
    pub fn average_success(&self) -> f64 {
        self.average
    }
}
