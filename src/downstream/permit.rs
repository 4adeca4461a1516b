//! Counts a caller's connection against `max_connections` and `max_memory`.
//!
//! A few *overflow* connections are accepted past those limits, so that their callers get a response and don't just hang.
//! One that sends a request takes over the permit of an idle connection, if it can. One that sends nothing takes nobody's.

use std::sync::Arc;
use std::time::Duration;

use crate::call::{Caller, ErrorKind, IdleEntry, IdleKind, Proxy};
use crate::clock;
use crate::memory::{self, Reservation};
use crate::policy::memory::{CONNECTION, Priority};
use crate::quota::Quota;

/// A request waits at most this long for an idle connection's permit. That is enough for a connection whose call has
/// just ended to be parked, and then to have been idle for long enough.
const LONGEST_WAIT: Duration = Duration::from_secs(2);
const TRY_EVERY: Duration = Duration::from_millis(50);

pub struct ConnectionPermit {
    pub proxy: Arc<Proxy>,
    pub worker: usize,
    /// This is the index of the address that the caller connected to, among the configuration's addresses.
    pub address: usize,
    is_overflow: bool,
    /// The caller has never sent a byte.
    is_silent: bool,
    _memory: Reservation,
}

impl ConnectionPermit {
    pub fn take(proxy: Arc<Proxy>, worker: usize, address: usize) -> Self {
        let is_overflow = memory::is_full() || !proxy.connections.try_take_one();
        if is_overflow {
            proxy.silent_overflow.take(1);
        }
        Self { proxy, worker, address, is_overflow, is_silent: true, _memory: Reservation::forced(CONNECTION) }
    }

    /// Returns what a new call on this connection needs to know.
    pub fn caller(&mut self) -> Caller {
        let refusal = (!self.promote() && self.is_crowded()).then(|| {
            let lacks_only_memory = memory::is_full() && self.proxy.connections.free() > 0;
            if lacks_only_memory { ErrorKind::OutOfMemory } else { ErrorKind::TooManyConnections }
        });
        let Self { worker, address, .. } = *self;
        Caller { proxy: self.proxy.clone(), worker, address, signals: Arc::default(), refusal }
    }

    pub fn is_overflow(&self) -> bool {
        self.is_overflow
    }

    /// Turns an overflow connection into an ordinary one if there is room now. Returns whether it is an ordinary one.
    pub fn promote(&mut self) -> bool {
        if self.is_overflow && !memory::is_full() && self.proxy.connections.try_take_one() {
            self.quota().release(1);
            self.is_overflow = false;
        }
        !self.is_overflow
    }

    /// Notes that input has come. An overflow connection then takes over the permit of an idle one. It waits for that
    /// only if its request would otherwise be refused, and enough connections have no call.
    pub async fn make_room_for_request(&mut self) {
        if std::mem::take(&mut self.is_silent) && self.is_overflow {
            self.proxy.overflow.take(1);
            self.proxy.silent_overflow.release(1);
        }
        let mut gives_up = None;
        while !self.promote() {
            let now = clock::now();
            if self.proxy.idle.take_permit(now) {
                // The two connections swap permits, so no count changes until the idle one has closed.
                self.is_overflow = false;
            } else if self.is_worth_waiting() && now < *gives_up.get_or_insert(now + LONGEST_WAIT) {
                Box::pin(tokio::time::sleep(TRY_EVERY)).await;
            } else {
                return;
            }
        }
    }

    /// Offers this connection to be closed for the sake of a new one, until [`Self::end_idle`]. An overflow connection
    /// that has sent something is not offered, since it closes soon anyway.
    pub fn begin_idle(&self) -> Option<IdleEntry> {
        let kind = match (self.is_overflow, self.is_silent) {
            (true, true) => IdleKind::SilentOverflow,
            (true, false) => return None,
            (false, true) => IdleKind::Silent,
            (false, false) => IdleKind::Established,
        };
        Some(self.proxy.idle.add(kind, clock::now()))
    }

    /// Ends the offer. If a new connection has taken this one's permit meanwhile, this one gets that connection's.
    pub fn end_idle(&mut self, entry: IdleEntry) {
        if self.proxy.idle.remove(entry) && !self.is_overflow {
            self.is_overflow = true;
            self.is_silent = false;
        }
    }

    /// Returns whether so many overflow connections have requests that this one may only be refused. Half of them never
    /// serve a call, so that there is always room to send a refusal.
    fn is_crowded(&self) -> bool {
        self.is_overflow && self.proxy.overflow.used() > self.proxy.overflow.limit() / 2
    }

    fn is_worth_waiting(&self) -> bool {
        let Proxy { connections, overflow, shared, .. } = &*self.proxy;
        let without_call = connections.used().saturating_sub(shared.calls.used());
        self.is_crowded() && connections.free() == 0 && without_call >= overflow.used()
    }

    /// Returns the count that this connection is in.
    fn quota(&self) -> &Quota {
        match (self.is_overflow, self.is_silent) {
            (false, _) => &self.proxy.connections,
            (true, false) => &self.proxy.overflow,
            (true, true) => &self.proxy.silent_overflow,
        }
    }
}

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        self.quota().release(1);
    }
}

/// Reserves memory for reading requests. Until there is some, the requests stay unread in the kernel, and so unsent.
pub async fn reserve_to_read(bytes: usize) -> Reservation {
    loop {
        if let Some(reservation) = Reservation::try_new(bytes, Priority::ReadingHead) {
            return reservation;
        }
        Box::pin(tokio::time::sleep(TRY_EVERY)).await;
    }
}
