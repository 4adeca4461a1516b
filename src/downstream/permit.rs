//! A connection's place within `max_connections` and `max_memory`, or among the few that are let in past them.

use std::sync::Arc;
use std::time::Duration;

use crate::call::{Caller, Proxy};
use crate::memory::{self, Reservation};
use crate::policy::memory::CONNECTION;

/// A connection that was used a moment ago is the likeliest to be used just as it is closed.
const SHORTEST_IDLE: Duration = Duration::from_secs(1);

pub struct ConnectionPermit {
    pub proxy: Arc<Proxy>,
    pub worker: usize,
    /// An index into the configuration's addresses.
    pub address: usize,
    is_overflow: bool,
    _memory: Reservation,
}

impl ConnectionPermit {
    pub fn take(proxy: Arc<Proxy>, worker: usize, address: usize) -> Self {
        let is_overflow = memory::is_short() || !proxy.connections.try_take_one();
        if is_overflow {
            proxy.overflow.take(1);
            proxy.close_idle.notify_one();
        }
        Self { proxy, worker, address, is_overflow, _memory: Reservation::take(CONNECTION) }
    }

    /// For a request that has just come.
    pub fn caller(&mut self) -> Caller {
        let is_over_limit = !self.promote() && self.is_crowded();
        let Self { worker, address, .. } = *self;
        Caller { proxy: self.proxy.clone(), worker, address, signals: Arc::default(), is_over_limit }
    }

    pub fn is_overflow(&self) -> bool {
        self.is_overflow
    }

    /// A place may have come free since the connection was accepted. Says whether it has one now.
    pub fn promote(&mut self) -> bool {
        if self.is_overflow && !memory::is_short() && self.proxy.connections.try_take_one() {
            self.proxy.overflow.release(1);
            self.is_overflow = false;
        }
        !self.is_overflow
    }

    /// Half of the overflow is kept from serving calls, so that there is always room to refuse one in words.
    pub fn is_crowded(&self) -> bool {
        self.is_overflow && self.proxy.overflow.used() > self.proxy.overflow.limit() / 2
    }

    /// For an idle connection: ends when a newcomer needs its place. The one that has waited longest goes first.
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
