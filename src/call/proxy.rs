//! The state that all calls share, on every worker: the routes, the journal, the process-wide limits and the drain.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use arc_swap::{ArcSwap, ArcSwapOption};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::error::{Error, ErrorKind};
use super::idle::IdleConnections;
use crate::journal::Journal;
use crate::memory::{self, Reservation};
use crate::policy::Moment;
use crate::policy::limits::{Limit, Limits, Resources};
use crate::policy::memory::Priority;
use crate::quota::Quota;
use crate::route::{Routing, SharedByRoutes};
use crate::telemetry::trace::Tracer;
use crate::telemetry::{AcceptErrors, AccessLog, Count, Counters, Throttle};
use crate::{clock, upstream};

pub struct Proxy {
    pub journal: Arc<Journal>,
    pub routing: ArcSwap<Routing>,
    /// A notification tells the reconciler that `routing` has been replaced.
    pub reloaded: Notify,
    pub shared: Arc<SharedByRoutes>,
    pub access_log: ArcSwapOption<AccessLog>,
    pub tracer: Option<Tracer>,
    pub preserve_header_case: AtomicBool,
    /// This counts callers' connections against `max_connections`.
    pub connections: Quota,
    /// This counts the few connections that are accepted past that limit, and have a request to be served or refused.
    pub overflow: Quota,
    /// This counts the connections past that limit that have sent nothing yet. They share the limit of `overflow`.
    pub silent_overflow: Quota,
    pub idle: IdleConnections,
    /// This counts the bytes of request bodies against `max_buffered`.
    pub buffered: Arc<Quota>,
    /// These count the calls that matched no route.
    pub unrouted: Counters,
    pub unparsable: Count,
    pub accept_errors: AcceptErrors,
    limits: Mutex<Limits>,
    releasing_bodies: Throttle,
    drain_ends: OnceLock<Moment>,
    drain_began: Notify,
    exiting: AtomicBool,
}

impl Proxy {
    pub fn new(journal: Arc<Journal>, tracer: Option<Tracer>) -> Self {
        Self {
            journal,
            routing: ArcSwap::default(),
            reloaded: Notify::new(),
            shared: Arc::default(),
            access_log: ArcSwapOption::empty(),
            tracer,
            preserve_header_case: AtomicBool::new(false),
            connections: Quota::default(),
            overflow: Quota::default(),
            silent_overflow: Quota::default(),
            idle: IdleConnections::default(),
            buffered: Arc::default(),
            unrouted: Counters::default(),
            unparsable: Count::new(),
            accept_errors: AcceptErrors::default(),
            limits: Mutex::new(Limits::within(Resources::default())),
            releasing_bodies: Throttle::new(),
            drain_ends: OnceLock::new(),
            drain_began: Notify::new(),
            exiting: AtomicBool::new(false),
        }
    }

    /// Frees a descriptor and memory for a new connection, if they are short. A descriptor is set aside for each call,
    /// but an idle connection to another gateway may be using it.
    pub(super) fn make_room_to_connect(&self, memory: usize) {
        if upstream::open_connections() >= self.shared.calls.limit() {
            self.drop_idle_connection();
        }
        self.make_room(|| memory::has_room(memory));
    }

    /// Closes idle connections to gateways until `fits` returns true. Returns false if none is left to close.
    pub(super) fn make_room(&self, mut fits: impl FnMut() -> bool) -> bool {
        while !fits() {
            if !self.drop_idle_connection() {
                self.release_bodies();
                return false;
            }
        }
        true
    }

    /// Adds `bytes` to a call's reservation, closing idle connections if that makes them fit.
    pub(super) fn reserve(&self, reservation: &mut Reservation, bytes: usize) -> Result<(), Error> {
        let fits = self.make_room(|| reservation.try_grow(bytes, Priority::NewWork));
        if fits { Ok(()) } else { Err(ErrorKind::OutOfMemory.into()) }
    }

    fn drop_idle_connection(&self) -> bool {
        self.routing.load().upstreams.iter().any(|upstream| upstream.pool.drop_one())
    }

    pub fn set_limits(&self, limits: Limits) {
        *self.limits.lock() = limits;
        self.connections.set_limit(limits.callers.most);
        self.overflow.set_limit(limits.overflow);
        self.buffered.set_limit(limits.buffered.most);
        self.shared.spare_calls.store(limits.spare, Relaxed);
        self.share_out_memory();
    }

    pub(super) fn limits(&self) -> Limits {
        *self.limits.lock()
    }

    /// Returns the limit that decides how many calls may be in flight. It doesn't ask the journal for its size, which
    /// would make every refusal wait for the journal's lock.
    pub(super) fn limit_on_calls(&self) -> Limit {
        let limits = self.limits();
        if self.shared.calls.limit() < limits.callers.most { limits.max_memory() } else { limits.callers.limit }
    }

    /// Gives calls the memory that the journal isn't using. It limits their number to match, so that the limiter deals
    /// with hung calls before memory runs out.
    pub fn share_out_memory(&self) {
        let limits = self.limits();
        let journal_bytes = self.journal.memory_used();
        memory::set_limit(limits.memory.shared(journal_bytes));
        self.shared.calls.set_limit(limits.calls(journal_bytes).most);
        upstream::set_connection_limit(self.shared.calls.limit());
    }

    pub fn max_memory(&self) -> usize {
        self.limits().memory.max_memory
    }

    /// Returns the bytes of `max_memory` that are in use, counting those set aside for the program and the journal.
    pub fn memory_used(&self) -> usize {
        self.max_memory().saturating_sub(memory::limit()) + memory::used()
    }

    /// Makes overdue calls drop the request bodies that they keep for a retry, and ends those whose callers have left.
    pub(super) fn release_bodies(&self) {
        if self.releasing_bodies.allows(Duration::from_millis(100)) {
            let now = clock::now();
            for route in &self.routing.load().routes {
                route.live.release_bodies(now);
            }
        }
    }

    /// Ends abandoned hung calls on every route if permits are short. One route's hang may be what is filling another.
    pub(super) fn reclaim_permits(&self) {
        if self.shared.calls.free() <= self.shared.calls.limit() / 8 {
            self.release_bodies();
        }
    }

    /// Ends abandoned hung calls if spare permits are in use. A route that gets by on those refuses nothing, so no
    /// refusal would prompt this.
    pub(super) fn reclaim_spare_permits(&self) {
        if self.shared.calls.used() > self.shared.calls.limit() {
            self.release_bodies();
        }
    }

    /// Begins the drain, which lasts until `end`. No connection is accepted any more, and each closes after its call.
    pub fn drain_until(&self, end: Moment) {
        self.drain_ends.get_or_init(|| end);
        self.drain_began.notify_waiters();
    }

    /// Returns when a waiting stream should next wake: at `due`, or at the end of the drain if that comes first.
    pub(super) fn next_check(&self, due: Moment, now: Moment) -> Moment {
        self.drain_ends.get().filter(|&&end| end > now).map_or(due, |&end| end.min(due))
    }

    pub(super) fn has_drain_ended(&self, now: Moment) -> bool {
        self.drain_ends.get().is_some_and(|&end| now >= end)
    }

    pub fn is_draining(&self) -> bool {
        self.drain_ends.get().is_some()
    }

    pub fn is_drained(&self) -> bool {
        self.connections.used() + self.overflow.used() + self.silent_overflow.used() + self.shared.calls.used() == 0
    }

    /// Returns a new call's deadline, or `None` if the drain would leave the call less than half of its `timeout`.
    pub(super) fn deadline(&self, timeout: Duration, now: Moment) -> Option<Moment> {
        Some(self.end_of_silence(timeout, now)).filter(|&deadline| deadline >= now + timeout / 2)
    }

    /// Returns when a wait of `timeout` from now ends. No wait outlasts the drain.
    pub(super) fn end_of_silence(&self, timeout: Duration, now: Moment) -> Moment {
        self.drain_ends.get().map_or(now + timeout, |&end| end.min(now + timeout))
    }

    /// Notes that the process is about to end, so that calls which are dropped now don't blame their callers.
    pub fn exit(&self) {
        self.exiting.store(true, Relaxed);
    }

    pub fn is_exiting(&self) -> bool {
        self.exiting.load(Relaxed)
    }

    pub async fn until_draining(&self) {
        let began = self.drain_began.notified();
        if !self.is_draining() {
            began.await;
        }
    }
}
