//! A limit on the rate of attempts, for a route or an upstream.
//!
//! A leaky bucket (GCRA) spreads the attempts out: each takes a token, which adds one to a debt that drains at the
//! limit's rate. An attempt waits until the debt is small enough. The `governor` crate isn't used because it can't
//! change its rate, as a replica's share of a fleet's limit must.
//!
//! The bucket alone would let a period have too many. It allows a burst, and attempts that then wait for the journal or
//! for a handshake can leave together. So each attempt is also counted just before its first byte, in a sliding window.

mod share;
#[cfg(test)]
mod tests;
mod window;

use std::num::NonZeroU32;
use std::time::Duration;

pub use share::Demand;
use share::FleetShare;
use window::SendWindow;

use super::Moment;
use super::gossip::Heard;

/// The longest that an attempt waits for its tokens, over all its rate limits together.
pub const LONGEST_WAIT: Duration = Duration::from_secs(1);
/// An attempt may be sent this long after the moment that it has booked. One that is later must book again.
pub const ON_TIME: Duration = Duration::from_millis(5);
/// The share of a period's attempts that may go at once, so that calls well within the limit seldom wait.
const BURST: f64 = 0.1;

/// A `rate_limit` setting: at most this many attempts in each period.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rate {
    pub attempts: NonZeroU32,
    pub per: Duration,
}

impl Rate {
    fn a_second(self) -> f64 {
        f64::from(self.attempts.get()) / self.guarded_period().as_secs_f64()
    }

    /// Returns the period with a little added, because attempts don't all take the same time to reach the gateway.
    fn guarded_period(self) -> Duration {
        self.per + (self.per / 50).clamp(2 * ON_TIME, Duration::from_millis(50))
    }
}

/// A rate limit's refusal of an attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limited {
    /// How long it is until an attempt could go without waiting.
    pub retry_in: Duration,
}

/// One rate limit's state on this replica.
///
/// Call [`take`](Self::take) before each attempt, and wait until the time that it returns. If the attempt isn't made
/// after all, call [`give_back`](Self::give_back). Once it has a connection, [`book`](Self::book) the moment that
/// [`next_free`](Self::next_free) returns, and send it then. In a fleet, each gossip round calls
/// [`report`](Self::report) and then [`receive_gossip`](Self::receive_gossip).
#[derive(Debug)]
pub struct RateLimit {
    rate: Rate,
    /// The tokens that have been taken and have not yet drained away, as of the time `at`.
    owed: f64,
    at: Moment,
    share: FleetShare,
    sent: SendWindow,
}

impl RateLimit {
    pub fn new(rate: Rate) -> Self {
        Self { rate, owed: 0.0, at: Moment::ZERO, share: FleetShare::whole(), sent: SendWindow::default() }
    }

    pub fn reconfigure(&mut self, rate: Rate, now: Moment) {
        self.drain(now);
        // Under a lower limit the debt is scaled down to drain in the same time, or it would block calls for long.
        self.owed *= (rate.a_second() / self.rate.a_second()).min(1.0);
        self.rate = rate;
    }

    /// Takes a token for one attempt, and returns when the attempt may go. Refuses if that would be after `deadline`.
    pub fn take(&mut self, deadline: Moment, now: Moment) -> Result<Moment, Limited> {
        self.drain(now);
        self.share.attempts = self.share.attempts.saturating_add(1);
        let burst = f64::from(self.rate.attempts.get()) * self.share.fraction * BURST;
        // A replica with a small share gets its calls unevenly, and would waste tokens if it couldn't save up one.
        let burst = if self.share.fraction < 1.0 { burst.max(1.0) } else { burst };
        let wait = Duration::try_from_secs_f64((self.owed - burst).max(0.0) / self.a_second()).unwrap_or(self.rate.per);
        if wait > deadline.saturating_sub(now) {
            return Err(Limited { retry_in: wait });
        }
        self.owed += 1.0;
        Ok(now + wait)
    }

    /// Gives back a token whose time has come, but which no attempt will use.
    pub fn give_back(&mut self, now: Moment) {
        self.drain(now);
        self.owed = (self.owed - 1.0).max(0.0);
    }

    /// Returns the earliest moment at which an attempt may be sent without putting too many in one period.
    pub fn next_free(&mut self, now: Moment) -> Moment {
        self.sent.next_free(self.most_in_period(), self.rate.guarded_period(), now)
    }

    /// Counts an attempt that is sent at this moment.
    pub fn book(&mut self, at: Moment) {
        self.sent.book(at, self.rate.guarded_period());
    }

    /// Returns the attempts a second that this replica may make.
    pub fn a_second(&self) -> f64 {
        let most = f64::from(self.most_in_period()) / f64::from(self.rate.attempts.get());
        self.rate.a_second() * self.share.fraction.min(most)
    }

    /// Returns this replica's share of a period's attempts. It is rounded down, so that the shares add up to no more
    /// than the limit, unless it is so small that over a tenth of it would be lost. The bucket then keeps its average.
    fn most_in_period(&self) -> u32 {
        let share = f64::from(self.rate.attempts.get()) * self.share.fraction;
        // A third of 60 must come to 20, and not to just under it.
        let whole = (share + 1e-6).floor();
        (if whole >= share * 0.9 { whole } else { share.ceil() } as u32).max(1)
    }

    /// Returns this replica's demand, if it should be published in this gossip round.
    pub fn report(&mut self, now: Moment) -> Option<Demand> {
        self.share.report(self.rate.a_second(), now)
    }

    /// Updates this replica's share from the others' demands. Call it after every gossip round that Valkey responded
    /// to, even one with no demands. `replicas` is the fleet's size, including this replica.
    pub fn receive_gossip(&mut self, demands: &[Heard<Demand>], replicas: usize, now: Moment) {
        self.drain(now);
        self.share.receive_gossip(demands, replicas, self.rate.a_second(), now);
    }

    /// Gives this replica the whole limit again.
    pub fn leave_fleet(&mut self) {
        self.share = FleetShare::whole();
    }

    fn drain(&mut self, now: Moment) {
        self.owed = (self.owed - now.saturating_sub(self.at).as_secs_f64() * self.a_second()).max(0.0);
        self.at = self.at.max(now);
    }
}
