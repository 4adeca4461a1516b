//! What a route's traffic is usually like: how often calls arrive, and how long a success takes. The `auto` thresholds
//! are fitted to these figures.

use std::time::Duration;

use super::latencies::Latencies;
use crate::policy::Moment;

/// How many of the latest arrivals give the rate. They are few, so that a burst on a quiet route shows at once.
const ARRIVALS: usize = 5;
/// Each success multiplies the remembered slowest latency by this factor, which halves it in 200 successes.
const FADE: f64 = 0.99654;
/// How long a false alarm is remembered. It is a time and not a count of calls, because a route may have a slow batch
/// now and then, with any number of quick calls in between.
const REMEMBER_FALSE_ALARM: Duration = Duration::from_secs(3600);
/// How many successes it takes before the route's latencies are trusted.
const SUCCESSES_TO_KNOW: u64 = 10;
/// The average latency follows roughly this many of the latest successes.
const SUCCESSES_AVERAGED: u64 = 32;

#[derive(Debug, Default)]
pub struct TrafficStats {
    /// The times of the latest arrivals, in a ring whose next index is `arrived % ARRIVALS`.
    arrivals: [Moment; ARRIVALS],
    /// How many calls have arrived in all, including blocked ones.
    pub arrived: usize,
    successes: u64,
    latencies: Latencies,
    /// How many other calls were in flight at the latest success.
    unfinished: u64,
    /// The latency of the slowest recent success, in seconds.
    slowest: f64,
    /// The moving average of the successes' latencies, in seconds.
    pub average: f64,
    /// The latency of the slowest recent false alarm, and when it may be forgotten.
    false_alarm: Option<(Duration, Moment)>,
}

impl TrafficStats {
    pub fn count_arrival(&mut self, now: Moment) {
        self.arrivals[self.arrived % ARRIVALS] = now;
        self.arrived += 1;
    }

    pub fn latest_arrival(&self) -> Option<Moment> {
        Some(self.arrivals[self.arrived.checked_sub(1)? % ARRIVALS])
    }

    /// Returns the calls a second over the latest few arrivals, including blocked ones. It is 1 until two have arrived.
    pub fn rate(&self) -> f64 {
        let known = self.arrived.min(ARRIVALS);
        if known < 2 {
            return 1.0;
        }
        let oldest = self.arrivals[(self.arrived - known) % ARRIVALS];
        let newest = self.arrivals[(self.arrived - 1) % ARRIVALS];
        ((known - 1) as f64 / newest.saturating_sub(oldest).as_secs_f64()).clamp(0.001, 10_000.0)
    }

    /// Records a success's latency. `unfinished` is the number of other calls in flight.
    pub fn count_success(&mut self, latency: Duration, unfinished: u64, now: Moment) {
        self.latencies.add(latency);
        self.unfinished = unfinished;
        self.successes += 1;
        self.false_alarm.take_if(|&mut (_, until)| now >= until);
        let latency = latency.as_secs_f64();
        self.slowest = latency.max(self.slowest * FADE);
        self.average += (latency - self.average) / self.successes.min(SUCCESSES_AVERAGED) as f64;
    }

    /// Records a false alarm: a slow call that succeeded after the state had changed, and so had not hung after all.
    pub fn count_false_alarm(&mut self, latency: Duration, now: Moment) {
        self.false_alarm = Some((latency.max(self.false_alarm()), now + REMEMBER_FALSE_ALARM));
    }

    /// Returns the latency of the slowest recent false alarm, or zero if there was none.
    pub fn false_alarm(&self) -> Duration {
        self.false_alarm.map_or(Duration::ZERO, |(latency, _)| latency)
    }

    pub fn has_succeeded(&self) -> bool {
        self.successes > 0
    }

    pub fn knows_latency(&self) -> bool {
        self.successes >= SUCCESSES_TO_KNOW
    }

    /// Returns a latency that hardly any success reaches: the 99th percentile plus the median, or twice the slowest if
    /// that is less. The slowest alone would give far too long a time where latency has a long tail.
    pub fn unusual_latency(&self) -> Duration {
        let twice_the_slowest = Duration::from_millis((self.slowest * 2000.0) as u64);
        twice_the_slowest.min(self.latencies.quantile(0.99).saturating_add(self.median()))
    }

    pub fn median(&self) -> Duration {
        self.latencies.quantile(0.5).min(Duration::from_secs_f64(self.slowest))
    }

    /// Returns how unlikely these waits are for a healthy gateway, as [`Latencies::surprise`] defines it.
    pub fn surprise(&self, waits: impl Iterator<Item = Duration>) -> f64 {
        self.latencies.surprise(waits, self.unfinished as f64 / self.successes.max(1) as f64)
    }
}
