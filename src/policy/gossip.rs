//! The timing of gossip between replicas. In each round a replica publishes its news to Valkey and reads the others'.
//! It has at most one value for each route or rate limit, and a new value replaces the old one.

use std::time::Duration;

/// The interval between rounds when nothing is urgent.
const USUAL: Duration = Duration::from_millis(250);
/// The shortest interval between rounds, which applies when a breaker asks for an early one.
pub const SOONEST: Duration = Duration::from_millis(25);
/// A value that is still true is published again at this interval.
pub const REPEAT: Duration = Duration::from_secs(2);
/// A value older than this is ignored, and Valkey may drop it.
pub const EXPIRES: Duration = Duration::from_secs(7);

/// A value that another replica has published.
#[derive(Clone, Copy, Debug)]
pub struct Heard<T> {
    pub replica: u64,
    /// How long ago the value was published, by Valkey's clock.
    pub age: Duration,
    pub value: T,
}

/// Returns the time until a replica's next round. Urgent rounds are spaced so that the whole fleet makes at most 800 a
/// second, but are never further apart than usual ones.
pub fn interval(is_urgent: bool, replicas: usize) -> Duration {
    if is_urgent { (SOONEST * replicas.min(1000) as u32 / 20).clamp(SOONEST, USUAL) } else { USUAL }
}
