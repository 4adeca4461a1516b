//! What all calls share, on every worker.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use arc_swap::{ArcSwap, ArcSwapOption};
use hyper::header::HeaderValue;
use parking_lot::Mutex;
use tokio::sync::Notify;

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
    draining: AtomicBool,
    drain_began: Notify,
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
    pub fn drain(&self) {
        self.draining.store(true, Relaxed);
        self.drain_began.notify_waiters();
    }

    pub fn is_draining(&self) -> bool {
        self.draining.load(Relaxed)
    }

    pub async fn until_draining(&self) {
        let began = self.drain_began.notified();
        if !self.is_draining() {
            began.await;
        }
    }
}

/// One body's share of `max_buffered`.
pub struct Room<'a> {
    buffered: &'a Limited,
    pub bytes: usize,
}

impl<'a> Room<'a> {
    pub fn new(proxy: &'a Proxy) -> Self {
        Self { buffered: &proxy.buffered, bytes: 0 }
    }

    pub fn grow_to(&mut self, bytes: usize) -> bool {
        let fits = |used| body_fits(bytes, used - self.bytes, self.buffered.limit());
        let grown = bytes <= self.bytes || self.buffered.take_if(bytes - self.bytes, fits);
        self.bytes = if grown { bytes.max(self.bytes) } else { self.bytes };
        grown
    }
}

impl Drop for Room<'_> {
    fn drop(&mut self) {
        self.buffered.give_back(self.bytes);
    }
}
