//! The part of `max_memory` that calls and connections share. They reserve from it before they allocate.
//!
//! A reservation is granted or refused at once, and nothing queues here.

use crate::policy::memory::{self, Priority};
use crate::quota::Quota;

static SHARED: Quota = Quota::unlimited();

/// A number of bytes that count against `max_memory` until this is dropped.
#[derive(Debug, Default)]
pub struct Reservation(usize);

pub fn set_limit(bytes: usize) {
    SHARED.set_limit(bytes);
}

pub fn limit() -> usize {
    SHARED.limit()
}

pub fn used() -> usize {
    SHARED.used()
}

/// Returns whether new work could reserve this many bytes now.
pub fn has_room(bytes: usize) -> bool {
    memory::fits(Priority::NewWork, SHARED.used() + bytes, SHARED.limit())
}

/// Returns whether less than an eighth is free, which is the time to close idle connections.
pub fn is_tight() -> bool {
    !has_room(SHARED.limit() / 8)
}

/// Returns whether no new work fits at all.
pub fn is_full() -> bool {
    !has_room(0)
}

impl Reservation {
    pub fn try_new(bytes: usize, priority: Priority) -> Option<Self> {
        let mut reservation = Self::default();
        reservation.try_grow(bytes, priority).then_some(reservation)
    }

    /// Counts memory that is already in use, even if that passes the limit.
    pub fn forced(bytes: usize) -> Self {
        let mut reservation = Self::default();
        reservation.grow(bytes);
        reservation
    }

    pub fn bytes(&self) -> usize {
        self.0
    }

    /// Adds memory that is already in use, even if that passes the limit.
    pub fn grow(&mut self, bytes: usize) {
        SHARED.take(bytes);
        self.0 += bytes;
    }

    /// Adds `bytes` if they fit, and returns whether they did.
    pub fn try_grow(&mut self, bytes: usize, priority: Priority) -> bool {
        let fits = SHARED.take_if(bytes, |used| memory::fits(priority, used.saturating_add(bytes), SHARED.limit()));
        self.0 += if fits { bytes } else { 0 };
        fits
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if self.0 > 0 {
            SHARED.release(self.0);
        }
    }
}
