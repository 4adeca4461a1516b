//! The rhythm in which replicas exchange values. Each publishes at most one for a route, in place of its last.

use std::time::Duration;

const USUAL: Duration = Duration::from_millis(250);
/// The least time from one exchange to the next, when a breaker asks for one.
pub const SOONEST: Duration = Duration::from_millis(25);
/// A value that still holds is published again this often.
pub const REPEAT: Duration = Duration::from_secs(2);
/// An older value is ignored, and the store may drop it.
pub const EXPIRES: Duration = Duration::from_secs(7);

/// Another replica's value.
#[derive(Clone, Copy, Debug)]
pub struct Heard<T> {
    pub replica: u64,
    /// Since it was published, by the store's clock.
    pub age: Duration,
    pub value: T,
}

/// From one exchange to the next. An urgent fleet makes 800 a second at most, or as many as usual.
pub fn interval(is_urgent: bool, replicas: usize) -> Duration {
    if is_urgent { (SOONEST * replicas.min(1000) as u32 / 20).clamp(SOONEST, USUAL) } else { USUAL }
}
