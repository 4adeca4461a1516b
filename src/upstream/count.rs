//! Counts the open connections to gateways, and reserves their memory.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::memory::Reservation;
use crate::policy::memory::Priority;

static OPEN: AtomicUsize = AtomicUsize::new(0);

/// Returns how many connections to any gateway are open or being opened.
pub fn open_connections() -> usize {
    OPEN.load(Relaxed)
}

/// Counts one connection, and keeps its memory reserved, until this is dropped.
pub struct OpenConnection {
    _memory: Reservation,
}

impl OpenConnection {
    /// Returns `None` if there is no memory for another connection.
    pub fn new(bytes: usize) -> Option<Self> {
        let _memory = Reservation::try_new(bytes, Priority::NewWork)?;
        OPEN.fetch_add(1, Relaxed);
        Some(Self { _memory })
    }
}

impl Drop for OpenConnection {
    fn drop(&mut self) {
        OPEN.fetch_sub(1, Relaxed);
    }
}
