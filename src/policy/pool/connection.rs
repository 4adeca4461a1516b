//! What the pool knows about one connection.

use std::time::Duration;

use crate::policy::Moment;

/// The times that decide what becomes of one connection.
#[derive(Clone, Copy, Debug)]
pub struct ConnectionAge {
    pub opened: Moment,
    /// The connection takes no request after this moment.
    pub retires_at: Moment,
    /// This is `None` while the connection is carrying a request.
    pub idle_since: Option<Moment>,
    /// This is the upstream's `idle_timeout`, or less if the gateway has asked for less.
    pub idle_timeout: Duration,
    /// The connection has carried a request. Gateways often have another idle limit for one that has not.
    pub was_used: bool,
}

/// How a connection had been waiting when a request was written to it. The default describes a new connection.
#[derive(Clone, Copy, Debug, Default)]
pub struct Idleness {
    pub duration: Duration,
    pub was_used: bool,
}

impl ConnectionAge {
    /// Returns the age of a connection that has just been opened.
    pub fn new(retires_at: Moment, idle_timeout: Duration, now: Moment) -> Self {
        Self { opened: now, retires_at, idle_since: Some(now), idle_timeout, was_used: false }
    }

    pub fn idleness(&self, now: Moment) -> Idleness {
        Idleness { duration: self.idle_for(now), was_used: self.was_used }
    }

    pub(super) fn idle_for(&self, now: Moment) -> Duration {
        self.idle_since.map_or(Duration::ZERO, |since| now.saturating_sub(since))
    }

    /// Returns when the settings say that the connection must be closed, if it stays idle.
    pub(super) fn closes_at(&self, now: Moment) -> Moment {
        self.retires_at.min(self.idle_since.unwrap_or(now) + self.idle_timeout)
    }
}

/// What the pool needs to know about a connection.
pub trait Pooled {
    /// Calls share such a connection, as in HTTP/2, and it stays in the pool while they use it.
    const IS_SHARED: bool;

    fn age(&self) -> ConnectionAge;

    /// Returns how many calls the connection can carry at once.
    fn capacity(&self) -> usize;
}
