//! What all calls share, on every worker.

use std::hash::{BuildHasher, RandomState};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use arc_swap::{ArcSwap, ArcSwapOption};
use hyper::header::HeaderValue;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::Error;
use crate::policy::Moment;
use crate::policy::limits::body_fits;
use crate::policy::sent_keys::SentKeys;
use crate::report::{AccessLog, Count, Tally};
use crate::route::Routing;
use crate::upstream;

#[derive(Default)]
pub struct Proxy {
    pub routing: ArcSwap<Routing>,
    pub access_log: ArcSwapOption<AccessLog>,
    pub preserve_header_case: AtomicBool,
    pub connections: Limited,
    /// Connections past the limit.
    pub turned_away: Limited,
    /// Bytes of request bodies.
    pub buffered: Limited,
    /// Counts the calls that have no route.
    pub unrouted: Tally,
    pub unparsable: Count,
    sent_keys: Mutex<SentKeys>,
    /// Keyed at random, so that nobody can choose keys that collide.
    key_hasher: RandomState,
    drain_ends: OnceLock<Moment>,
    drain_began: Notify,
    exiting: AtomicBool,
}

/// An amount in use, and its limit, which a reload may change.
#[derive(Default)]
pub struct Limited {
    used: AtomicUsize,
    limit: AtomicUsize,
}

impl Limited {
    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    pub fn limit(&self) -> usize {
        self.limit.load(Relaxed)
    }

    pub fn set_limit(&self, limit: usize) {
        self.limit.store(limit, Relaxed);
    }

    pub(super) fn take_one(&self) -> bool {
        self.take_if(1, |used| used < self.limit())
    }

    pub(super) fn take_if(&self, amount: usize, fits: impl Fn(usize) -> bool) -> bool {
        self.used.fetch_update(Relaxed, Relaxed, |used| fits(used).then(|| used + amount)).is_ok()
    }

    pub(super) fn give_back(&self, amount: usize) {
        self.used.fetch_sub(amount, Relaxed);
    }
}

impl Proxy {
    pub(super) fn remember<'a>(&self, keys: impl Iterator<Item = &'a HeaderValue>, now: Moment) {
        for hash in keys.map(|key| self.key_hasher.hash_one(key.as_bytes())) {
            self.sent_keys.lock().insert(hash, now);
        }
    }

    pub(super) fn has_sent<'a>(&self, keys: impl Iterator<Item = &'a HeaderValue>, now: Moment) -> bool {
        keys.map(|key| self.key_hasher.hash_one(key.as_bytes())).any(|hash| self.sent_keys.lock().contains(hash, now))
    }

    /// Each caller has one descriptor set aside for an upstream, but it may be sitting in another pool.
    pub(super) fn make_room_to_connect(&self) {
        if upstream::open_connections() >= self.connections.limit() {
            self.routing.load().upstreams.iter().any(|upstream| upstream.pool.drop_one());
        }
    }

    /// From now on no connection is accepted, and each closes after its call.
    pub fn drain_until(&self, end: Moment) {
        self.drain_ends.get_or_init(|| end);
        self.drain_began.notify_waiters();
    }

    pub fn is_draining(&self) -> bool {
        self.drain_ends.get().is_some()
    }

    /// A call must end before the process does. `None` if that leaves it less than half its time.
    pub(super) fn deadline(&self, timeout: Duration, now: Moment) -> Option<Moment> {
        let deadline = self.drain_ends.get().map_or(now + timeout, |&end| end.min(now + timeout));
        (deadline >= now + timeout / 2).then_some(deadline)
    }

    /// Whatever still runs is about to be cut off.
    pub fn exit(&self) {
        self.exiting.store(true, Relaxed);
    }

    pub(super) fn is_exiting(&self) -> bool {
        self.exiting.load(Relaxed)
    }

    pub async fn until_draining(&self) {
        let began = self.drain_began.notified();
        if !self.is_draining() {
            began.await;
        }
    }
}

/// One body's share of `max_buffered`.
#[derive(Default)]
pub struct Room {
    pub bytes: usize,
}

impl Room {
    pub fn give_back(&mut self, proxy: &Proxy) {
        if self.bytes > 0 {
            proxy.buffered.give_back(std::mem::take(&mut self.bytes));
        }
    }

    pub fn grow_to(&mut self, bytes: usize, proxy: &Proxy) -> Result<(), Error> {
        let fits_beside = |others| body_fits(bytes, others, proxy.buffered.limit());
        if bytes <= self.bytes || proxy.buffered.take_if(bytes - self.bytes, |used| fits_beside(used - self.bytes)) {
            self.bytes = self.bytes.max(bytes);
            return Ok(());
        }
        // "Try later" would be untrue of a body that doesn't fit even alone.
        Err(if fits_beside(0) { Error::TOO_MUCH_BUFFERED } else { Error::BODY_NEVER_FITS })
    }
}
