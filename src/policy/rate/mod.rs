//! A limit on attempts, for a route or an upstream.
//!
//! This is GCRA in its leaky-bucket form. `governor` can't change its rate, as a share of a fleet's limit does.

mod share;
#[cfg(test)]
mod tests;

use std::num::NonZeroU32;
use std::time::Duration;

pub use share::Demand;
use share::Share;

use super::Moment;
use super::gossip::Heard;

/// For all of an attempt's limits together.
pub const LONGEST_WAIT: Duration = Duration::from_secs(1);
/// The share of a period's attempts that may go at once, so that calls well within the limit seldom wait.
const BURST: f64 = 0.1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rate {
    pub attempts: NonZeroU32,
    pub per: Duration,
}

impl Rate {
    fn a_second(self) -> f64 {
        f64::from(self.attempts.get()) / self.per.as_secs_f64().max(0.001)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limited {
    /// Until an attempt would go without waiting.
    pub retry_in: Duration,
}

#[derive(Debug)]
pub struct RateLimit {
    rate: Rate,
    /// The attempts that the rate hasn't yet paid for, as of `at`.
    owed: f64,
    at: Moment,
    share: Share,
}

impl RateLimit {
    pub fn new(rate: Rate) -> Self {
        Self { rate, owed: 0.0, at: Moment::ZERO, share: Share::default() }
    }

    pub fn reconfigure(&mut self, rate: Rate, now: Moment) {
        self.drain(now);
        // What is owed keeps its length in time at most, or a much lower limit would stop everything for long.
        self.owed *= (rate.a_second() / self.rate.a_second()).min(1.0);
        self.rate = rate;
    }

    /// Reserves an attempt's turn, no later than `deadline`, and gives its moment.
    pub fn take(&mut self, deadline: Moment, now: Moment) -> Result<Moment, Limited> {
        self.drain(now);
        self.share.count_attempt();
        let burst = f64::from(self.rate.attempts.get()) * self.share.fraction() * BURST;
        // A small share gets its calls unevenly, and would lose turns that it couldn't save up.
        let burst = if self.share.fraction() < 1.0 { burst.max(1.0) } else { burst };
        let wait = Duration::try_from_secs_f64((self.owed - burst).max(0.0) / self.a_second()).unwrap_or(self.rate.per);
        if wait > deadline.saturating_sub(now) {
            return Err(Limited { retry_in: wait });
        }
        self.owed += 1.0;
        Ok(now + wait)
    }

    /// For a turn that has just come, and makes no attempt.
    pub fn give_back(&mut self, now: Moment) {
        self.drain(now);
        self.owed = (self.owed - 1.0).max(0.0);
    }

    /// Attempts a second that this replica may make.
    pub fn a_second(&self) -> f64 {
        self.rate.a_second() * self.share.fraction()
    }

    /// What to publish in this exchange, if anything.
    pub fn report(&mut self, now: Moment) -> Option<Demand> {
        self.share.report(self.rate.a_second(), now)
    }

    /// After each exchange that was answered, even with nothing. `replicas` includes this one.
    pub fn hear(&mut self, demands: &[Heard<Demand>], replicas: usize, now: Moment) {
        self.drain(now);
        self.share.hear(demands, replicas, self.rate.a_second(), now);
    }

    /// From now on the whole limit is its own.
    pub fn leave_fleet(&mut self) {
        self.share = Share::default();
    }

    fn drain(&mut self, now: Moment) {
        self.owed = (self.owed - now.saturating_sub(self.at).as_secs_f64() * self.a_second()).max(0.0);
        self.at = self.at.max(now);
    }
}
