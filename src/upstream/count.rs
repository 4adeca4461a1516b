//! Counts the open connections to gateways, and reserves their memory.

use crate::memory::{self, Reservation};
use crate::policy::memory::Priority;
use crate::quota::Quota;

static OPEN: Quota = Quota::unlimited();

/// Returns how many connections to any gateway are open or being opened.
pub fn open_connections() -> usize {
    OPEN.used()
}

/// Sets how many connections to gateways there are descriptors for.
pub fn set_connection_limit(connections: usize) {
    OPEN.set_limit(connections);
}

/// Returns whether there is plenty of memory and of descriptors. Spares must never take what calls need.
pub fn has_room_for_spare() -> bool {
    !memory::is_tight() && OPEN.free() > OPEN.limit() / 8
}

/// Counts one connection, and keeps its memory reserved, until this is dropped.
pub struct OpenConnection {
    _memory: Reservation,
}

impl OpenConnection {
    /// Returns `None` if there is no memory for another connection.
    pub fn new(bytes: usize) -> Option<Self> {
        let _memory = Reservation::try_new(bytes, Priority::NewWork)?;
        OPEN.take(1);
        Some(Self { _memory })
    }
}

impl Drop for OpenConnection {
    fn drop(&mut self) {
        OPEN.release(1);
    }
}
