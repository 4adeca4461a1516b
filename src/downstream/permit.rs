//! Counts a caller's connection against `max_connections` and `max_memory`.
//!
//! A few *overflow* connections are accepted past those limits, so that their callers get a response and don't just hang.

use std::sync::Arc;
use std::time::Duration;

use crate::call::{Caller, Proxy};
use crate::memory::{self, Reservation};
use crate::policy::memory::{CONNECTION, Priority};

/// A connection is closed to make room only after it has been idle for this long. One that was used a moment ago is
/// the likeliest to be used again just as we close it.
const SHORTEST_IDLE: Duration = Duration::from_secs(1);

pub struct ConnectionPermit {
    pub proxy: Arc<Proxy>,
    pub worker: usize,
    /// This is the index of the address that the caller connected to, among the configuration's addresses.
    pub address: usize,
    is_overflow: bool,
    _memory: Reservation,
}

impl ConnectionPermit {
    pub fn take(proxy: Arc<Proxy>, worker: usize, address: usize) -> Self {
        let is_overflow = memory::is_full() || !proxy.connections.try_take_one();
        if is_overflow {
            proxy.overflow.take(1);
            proxy.close_idle.notify_one();
        }
        Self { proxy, worker, address, is_overflow, _memory: Reservation::forced(CONNECTION) }
    }

    /// Returns what a new call on this connection needs to know.
    pub fn caller(&mut self) -> Caller {
        let is_over_limit = !self.promote() && self.is_crowded();
        let Self { worker, address, .. } = *self;
        Caller { proxy: self.proxy.clone(), worker, address, signals: Arc::default(), is_over_limit }
    }

    pub fn is_overflow(&self) -> bool {
        self.is_overflow
    }

    /// Turns an overflow connection into an ordinary one if there is room now. Returns whether it is an ordinary one.
    pub fn promote(&mut self) -> bool {
        if self.is_overflow && !memory::is_full() && self.proxy.connections.try_take_one() {
            self.proxy.overflow.release(1);
            self.is_overflow = false;
        }
        !self.is_overflow
    }

    /// Returns whether there are so many overflow connections that this one may only be refused. Half of them never serve
    /// a call, so that there is always room to send a refusal.
    pub fn is_crowded(&self) -> bool {
        self.is_overflow && self.proxy.overflow.used() > self.proxy.overflow.limit() / 2
    }

    /// Returns when this idle connection should close to make room for a new one. The longest idle is chosen first.
    pub async fn until_needed(&self) {
        if self.is_overflow {
            return std::future::pending().await;
        }
        tokio::time::sleep(SHORTEST_IDLE).await;
        loop {
            self.proxy.close_idle.notified().await;
            if self.proxy.overflow.used() > 0 {
                return;
            }
        }
    }
}

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        if self.is_overflow { &self.proxy.overflow } else { &self.proxy.connections }.release(1);
    }
}

/// Reserves memory for reading requests. Until there is some, the requests stay unread in the kernel, and so unsent.
pub async fn reserve_to_read(bytes: usize) -> Reservation {
    loop {
        if let Some(reservation) = Reservation::try_new(bytes, Priority::ReadingHead) {
            return reservation;
        }
        Box::pin(tokio::time::sleep(Duration::from_millis(50))).await;
    }
}
