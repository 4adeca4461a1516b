//! How many connections to upstreams are open, and their memory.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::memory::Reservation;
use crate::policy::memory::Class;

static OPEN: AtomicUsize = AtomicUsize::new(0);

/// To all upstreams, with those still being opened.
pub fn open_connections() -> usize {
    OPEN.load(Relaxed)
}

/// Counts one connection for as long as it lives.
pub struct Counted {
    _memory: Reservation,
}

impl Counted {
    /// `None` if there is no memory for another.
    pub fn new(bytes: usize) -> Option<Self> {
        let _memory = Reservation::try_take(bytes, Class::Call)?;
        OPEN.fetch_add(1, Relaxed);
        Some(Self { _memory })
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        OPEN.fetch_sub(1, Relaxed);
    }
}
