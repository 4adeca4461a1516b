//! What all calls share, on every worker.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use arc_swap::{ArcSwap, ArcSwapOption};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::Error;
use crate::journal::Journal;
use crate::memory::{self, Reservation};
use crate::policy::Moment;
use crate::policy::memory::{Class, Plan};
use crate::quota::Quota;
use crate::route::{Common, Routing};
use crate::telemetry::trace::Tracer;
use crate::telemetry::{AcceptErrors, AccessLog, Count, Counters, Throttle};
use crate::{clock, upstream};

pub struct Proxy {
    pub journal: Arc<Journal>,
    pub routing: ArcSwap<Routing>,
    pub common: Arc<Common>,
    pub access_log: ArcSwapOption<AccessLog>,
    pub tracer: Option<Tracer>,
    pub preserve_header_case: AtomicBool,
    pub connections: Quota,
    /// Connections past that limit.
    pub overflow: Quota,
    /// Asks the connection that has been idle for longest to make room.
    pub close_idle: Notify,
    /// Bytes of request bodies.
    pub buffered: Arc<Quota>,
    /// Counts the calls that have no route.
    pub unrouted: Counters,
    pub unparsable: Count,
    pub accept_errors: AcceptErrors,
    memory_plan: Mutex<Plan>,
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
            common: Arc::default(),
            access_log: ArcSwapOption::empty(),
            tracer,
            preserve_header_case: AtomicBool::new(false),
            connections: Quota::default(),
            overflow: Quota::default(),
            close_idle: Notify::new(),
            buffered: Arc::default(),
            unrouted: Counters::default(),
            unparsable: Count::new(),
            accept_errors: AcceptErrors::default(),
            memory_plan: Mutex::default(),
            releasing_bodies: Throttle::new(),
            drain_ends: OnceLock::new(),
            drain_began: Notify::new(),
            exiting: AtomicBool::new(false),
        }
    }

    /// Each call has one descriptor set aside for an upstream, but it may be sitting in another pool.
    pub(super) fn make_room_to_connect(&self, memory: usize) {
        if upstream::open_connections() >= self.common.calls.limit() {
            self.drop_idle_connection();
        }
        self.make_room(|| memory::has_room(memory));
    }

    /// Closes idle connections until `fits` is true, and says whether it is.
    pub(super) fn make_room(&self, mut fits: impl FnMut() -> bool) -> bool {
        while !fits() {
            if !self.drop_idle_connection() {
                self.release_bodies();
                return false;
            }
        }
        true
    }

    pub(super) fn take_memory(&self, bytes: usize) -> Result<Reservation, Error> {
        let mut grant = Reservation::default();
        self.make_room(|| grant.try_grow(bytes, Class::Call)).then_some(grant).ok_or(Error::OUT_OF_MEMORY)
    }

    fn drop_idle_connection(&self) -> bool {
        self.routing.load().upstreams.iter().any(|upstream| upstream.pool.drop_one())
    }

    pub fn set_memory_plan(&self, plan: Plan) {
        *self.memory_plan.lock() = plan;
        self.share_out_memory();
    }

    /// Calls get what the journal leaves. Their number is held to that too, so that hung ones give way in time.
    pub fn share_out_memory(&self) {
        let (plan, remembered) = (*self.memory_plan.lock(), self.journal.memory_used());
        memory::set_limit(plan.shared(remembered));
        self.common.calls.set_limit(self.connections.limit().min(plan.ordinary_calls(remembered)));
    }

    pub fn max_memory(&self) -> usize {
        self.memory_plan.lock().max_memory
    }

    /// With all that is set aside.
    pub fn memory_used(&self) -> usize {
        self.max_memory().saturating_sub(memory::limit()) + memory::used()
    }

    /// For when memory is used up, which hung calls must not keep it.
    pub(super) fn release_bodies(&self) {
        if self.releasing_bodies.allows(Duration::from_millis(100)) {
            let now = clock::now();
            self.routing.load().routes.iter().for_each(|route| route.live.release_bodies(now));
        }
    }

    /// For when a route is full. What it lacks may be held by another route's hung calls.
    pub(super) fn reclaim_places(&self) {
        if self.common.calls.free() <= self.common.calls.limit() / 8 {
            self.release_bodies();
        }
    }

    /// A route that gets by on spare places refuses nothing, and so would never ask for the others back.
    pub(super) fn reclaim_spare_places(&self) {
        if self.common.calls.used() > self.common.calls.limit() {
            self.release_bodies();
        }
    }

    /// From now on no connection is accepted, and each closes after its call.
    pub fn drain_until(&self, end: Moment) {
        self.drain_ends.get_or_init(|| end);
        self.drain_began.notify_waiters();
    }

    /// `due`, or the end of the drain if that is still to come before it.
    pub(super) fn next_look(&self, due: Moment, now: Moment) -> Moment {
        self.drain_ends.get().filter(|&&end| end > now).map_or(due, |&end| end.min(due))
    }

    pub(super) fn has_drain_ended(&self, now: Moment) -> bool {
        self.drain_ends.get().is_some_and(|&end| now >= end)
    }

    pub fn is_draining(&self) -> bool {
        self.drain_ends.get().is_some()
    }

    pub fn is_drained(&self) -> bool {
        self.connections.used() + self.overflow.used() + self.common.calls.used() == 0
    }

    /// A call must end before the process does. `None` if that leaves it less than half its time.
    pub(super) fn deadline(&self, timeout: Duration, now: Moment) -> Option<Moment> {
        Some(self.end_of_silence(timeout, now)).filter(|&deadline| deadline >= now + timeout / 2)
    }

    pub(super) fn end_of_silence(&self, timeout: Duration, now: Moment) -> Moment {
        self.drain_ends.get().map_or(now + timeout, |&end| end.min(now + timeout))
    }

    /// Whatever still runs is about to be cut off.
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
