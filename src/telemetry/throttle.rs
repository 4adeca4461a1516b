//! Warnings of trouble that every call or connection may meet.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use super::Count;
use crate::clock;

pub const REPEAT_WARNING_AFTER: Duration = Duration::from_secs(10);

/// Lets something be done at most once in a while.
#[derive(Debug, Default)]
pub struct Throttle {
    next_millis: AtomicU64,
}

impl Throttle {
    pub const fn new() -> Self {
        Self { next_millis: AtomicU64::new(0) }
    }

    pub fn allows(&self, every: Duration) -> bool {
        let now = clock::uptime().as_millis() as u64;
        let postpone = |next| (now >= next).then(|| now + every.as_millis() as u64);
        self.next_millis.fetch_update(Relaxed, Relaxed, postpone).is_ok()
    }
}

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
