//! Limits how often a warning is logged, for trouble that every call or connection may run into.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use super::Count;
use crate::clock;

pub const REPEAT_WARNING_AFTER: Duration = Duration::from_secs(10);

/// Lets something happen at most once in an interval, across all threads.
#[derive(Debug, Default)]
pub struct Throttle {
    /// The uptime in milliseconds at which the action is next allowed.
    next_millis: AtomicU64,
}

impl Throttle {
    pub const fn new() -> Self {
        Self { next_millis: AtomicU64::new(0) }
    }

    /// Returns whether the action may happen now. If so, it is not allowed again for the time `every`.
    pub fn allows(&self, every: Duration) -> bool {
        let now = clock::uptime().as_millis() as u64;
        let postpone = |next| (now >= next).then(|| now + every.as_millis() as u64);
        self.next_millis.fetch_update(Relaxed, Relaxed, postpone).is_ok()
    }
}

/// Counts the failures to accept a connection, and warns of them now and then.
#[derive(Default)]
pub struct AcceptErrors {
    pub count: Count,
    warning: Throttle,
}

impl AcceptErrors {
    pub fn note(&self, cause: &io::Error) {
        self.count.add(1);
        if self.warning.allows(REPEAT_WARNING_AFTER) {
            tracing::warn!(%cause, "cannot accept a connection");
        }
    }
}
