//! An upstream's pooled connections. The decisions are in `policy/pool`, and this file gives them real connections and
//! the real clock.

use std::sync::Arc;
use std::task::{Context, Waker};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::connect::{Connected, Version};
use super::http1::Http1Connection;
use super::http2::{Http2Connection, StreamLease};
use crate::clock;
use crate::config::UpstreamConfig;
use crate::policy::Moment;
use crate::policy::pool::{ConnectionPool, Idleness, Loss, Review};

/// Spares are not worth opening if the settings give them less time than this.
const SHORTEST_SPARE: Duration = Duration::from_secs(1);

pub struct Pool {
    state: Mutex<PoolState>,
    /// Each worker has its own connections, because a socket belongs to the runtime that opened it.
    workers: Box<[WorkerSignals]>,
}

struct PoolState {
    http1: ConnectionPool<Box<Http1Connection>>,
    http2: ConnectionPool<Arc<Http2Connection>>,
    /// These wake each worker's keeper, for a review that can't wait for its deadline.
    keepers: Box<[Option<Waker>]>,
    /// A reload has replaced the upstream, so its keepers end. The last call that still uses it drops the pool.
    is_retired: bool,
}

#[derive(Default)]
struct WorkerSignals {
    /// Each [`Http1Call`] holds a clone of this, so the reference count gives the number of those calls.
    http1_calls: Arc<()>,
    /// This wakes a call that is opening an HTTP/1.1 connection, when another has become idle.
    has_idle: Notify,
}

/// Counts a call that has an HTTP/1.1 connection, or is waiting for one, until this is dropped.
pub struct Http1Call {
    pool: Arc<Pool>,
    worker: usize,
    _counted: Arc<()>,
}

/// A connection that one attempt has to itself. Dropping the lease closes the connection.
pub struct Http1Lease {
    pub connection: Box<Http1Connection>,
    /// This is `None` if the connection was opened for this attempt.
    pub(super) idle: Option<Idleness>,
    call: Http1Call,
}

/// How [`Http1Call::lease_during`] ended.
pub enum Waited<T> {
    Finished(Http1Call, T),
    Leased(Http1Lease),
}

impl Http1Lease {
    /// Returns the connection to the pool. It must have no request under way, and this must run on the same worker.
    pub fn release(self) {
        let Self { mut connection, call: Http1Call { pool, worker, .. }, .. } = self;
        let now = connection.become_idle();
        if now < connection.age.retires_at && (connection.is_idle() || connection.is_usable()) {
            pool.state.lock().http1.add(worker, connection);
            pool.workers[worker].has_idle.notify_one();
        }
    }
}

impl Http1Call {
    /// Takes an idle connection, or returns the call if there is none.
    pub fn lease(self) -> Result<Http1Lease, Self> {
        let now = clock::uptime();
        let connection = {
            let mut state = self.pool.state.lock();
            let in_flight = self.note(&mut state, now);
            let taken = std::iter::from_fn(|| state.http1.take(self.worker, in_flight, now));
            { taken }.find_map(|mut connection| connection.leave_pool().then_some(connection))
        };
        match connection {
            Some(connection) => Ok(Http1Lease { idle: Some(connection.age.idleness(now)), connection, call: self }),
            None => Err(self),
        }
    }

    /// Runs `step` to its end, unless a connection becomes idle first. If `passes_over_until` then returns a moment, the
    /// call leaves that connection to others, and looks for one again at that moment.
    pub async fn lease_during<T>(
        mut self,
        mut step: impl Future<Output = T> + Unpin,
        passes_over_until: impl Fn() -> Option<Moment>,
    ) -> Waited<T> {
        loop {
            let has_idle = &self.pool.workers[self.worker].has_idle;
            tokio::select! {
                biased;
                output = &mut step => return Waited::Finished(self, output),
                () = has_idle.notified() => {}
            }
            if let Some(until) = passes_over_until() {
                has_idle.notify_one();
                if let Some(output) = clock::before(until, &mut step).await {
                    return Waited::Finished(self, output);
                }
            }
            self = match self.lease() {
                Ok(lease) => return Waited::Leased(lease),
                Err(call) => call,
            };
        }
    }

    /// Leases a connection that was opened for this call.
    pub fn adopt(self, connection: Box<Http1Connection>) -> Http1Lease {
        self.note(&mut self.pool.state.lock(), clock::uptime());
        Http1Lease { connection, idle: None, call: self }
    }

    /// Tells the pool of this call, and returns how many are in flight on its worker.
    fn note(&self, state: &mut PoolState, now: Moment) -> usize {
        let in_flight = self.pool.http1_calls(self.worker);
        if state.http1.note_call(self.worker, in_flight, now) {
            state.wake_keeper(self.worker);
        }
        in_flight
    }
}

/// Runs the same statement on the pool of either HTTP version.
macro_rules! on_pool {
    ($state:expr, $version:expr, |$pool:ident| $step:expr) => {
        match &mut *$state {
            PoolState { http2: $pool, .. } if $version.is_http2() => $step,
            PoolState { http1: $pool, .. } => $step,
        }
    };
}

impl Pool {
    pub fn new(config: &UpstreamConfig, workers: usize) -> Self {
        let keeps_warm = config.keep_warm && config.idle_timeout.min(config.max_connection_age) >= SHORTEST_SPARE;
        let state = PoolState {
            http1: ConnectionPool::new(workers, keeps_warm, config.tls.is_some()),
            http2: ConnectionPool::new(workers, keeps_warm, config.tls.is_some()),
            keepers: vec![None; workers].into(),
            is_retired: false,
        };
        Self { state: Mutex::new(state), workers: (0..workers).map(|_| WorkerSignals::default()).collect() }
    }

    /// Takes over what the pool of the same gateway had learned before a reload.
    pub(super) fn inherit(&self, earlier: &Self) {
        let (mut state, earlier) = (self.state.lock(), earlier.state.lock());
        state.http1.inherit(&earlier.http1);
        state.http2.inherit(&earlier.http2);
    }

    pub(super) fn begin_http1_call(self: &Arc<Self>, worker: usize) -> Http1Call {
        Http1Call { pool: self.clone(), worker, _counted: self.workers[worker].http1_calls.clone() }
    }

    fn http1_calls(&self, worker: usize) -> usize {
        Arc::strong_count(&self.workers[worker].http1_calls) - 1
    }

    /// Leases a stream on a connection that is open and has room for it.
    pub(super) fn lease_stream(&self, worker: usize) -> Option<StreamLease> {
        let now = clock::uptime();
        let mut state = self.state.lock();
        let lease = state.http2.usable(worker, now).find_map(|connection| connection.lease(now))?;
        state.note_stream(worker, now);
        Some(lease)
    }

    /// Adds an HTTP/2 connection that was opened for a call, and leases that call's stream.
    pub(super) fn adopt_http2(&self, worker: usize, connection: Http2Connection) -> StreamLease {
        let connection = Arc::new(connection);
        let lease = connection.first_lease();
        let mut state = self.state.lock();
        state.http2.add(worker, connection);
        state.note_stream(worker, clock::uptime());
        state.wake_keeper(worker);
        lease
    }

    pub(super) fn note_handshake(&self, version: Version, took: Duration) {
        on_pool!(self.state.lock(), version, |pool| pool.note_handshake(took));
    }

    /// Notes that a connection could not be opened. Returns whether scouts were closed, in case they were the cause.
    pub(super) fn note_refusal(&self, version: Version) -> bool {
        on_pool!(self.state.lock(), version, |pool| pool.note_refusal(clock::uptime()))
    }

    pub(super) fn may_adopt_opening(&self, worker: usize) -> bool {
        self.state.lock().http1.may_adopt_opening(worker)
    }

    /// Counts an HTTP/1.1 connection that is being opened as a spare, because its call no longer needs it.
    pub(super) fn adopt_opening(&self, worker: usize) {
        self.state.lock().http1.adopt_opening(worker);
    }

    /// Ends the opening of a spare, with its connection if there is one.
    pub(super) fn end_opening(&self, worker: usize, version: Version, connected: Option<Connected>) {
        let now = clock::uptime();
        let mut state = self.state.lock();
        match connected {
            Some(Connected::Http1(connection)) if !version.is_http2() => {
                state.http1.end_opening(worker, Some(connection), now);
                self.workers[worker].has_idle.notify_one();
            }
            Some(Connected::Http2(connection)) if version.is_http2() => {
                state.http2.end_opening(worker, Some(Arc::new(connection)), now);
            }
            _ => on_pool!(state, version, |pool| pool.end_opening(worker, None, now)),
        }
        state.wake_keeper(worker);
    }

    pub(super) fn note_response(&self, version: Version, idle: Idleness) {
        on_pool!(self.state.lock(), version, |pool| pool.note_response(idle));
    }

    /// Notes a request that had no response. If that suggests a NAT, it returns the new limit on idle time.
    pub(super) fn note_loss(&self, version: Version, idle: Idleness, loss: Loss) -> Option<Duration> {
        on_pool!(self.state.lock(), version, |pool| pool.note_loss(idle, loss, clock::uptime()))
    }

    /// Reviews one worker's HTTP/1.1 and HTTP/2 connections. The task of `context` is woken when the gateway closes one,
    /// or another review is needed early. Returns `None` once the pool is retired.
    pub(super) fn review(
        &self,
        worker: usize,
        has_room: [bool; 2],
        is_connecting: bool,
        context: &mut Context<'_>,
    ) -> Option<[Review; 2]> {
        let now = clock::uptime();
        let mut state = self.state.lock();
        if state.is_retired {
            return None;
        }
        state.keepers[worker] = Some(context.waker().clone());
        let (calls, streams) = (self.http1_calls(worker), state.streams(worker, now));
        Some([
            state
                .http1
                .review(worker, calls, has_room[0], is_connecting, now, |connection| connection.poll_closed(context)),
            state
                .http2
                .review(worker, streams, has_room[1], is_connecting, now, |connection| connection.poll_closed(context)),
        ])
    }

    /// Closes the connections that have been silent since `moment`. Whatever silently broke one has likely broken them all.
    pub fn close_silent_since(&self, moment: Moment) {
        let now = clock::read();
        let uptime = now.uptime.saturating_sub(now.now.saturating_sub(moment));
        let mut state = self.state.lock();
        state.http1.retain(|connection| connection.age.idle_since > Some(uptime));
        state.http2.retain(|connection| connection.was_heard_after(moment));
        state.http1.note_failure(now.uptime);
        state.http2.note_failure(now.uptime);
        state.wake_keepers();
    }

    /// Closes all the connections, and opens no spare until a call gets a response. A spare that was opened during an
    /// outage could lead to a server that stays dead, and so fail the probe that should find the recovery.
    pub fn clear(&self) {
        let mut state = self.state.lock();
        state.http1.retain(|_| false);
        state.http2.retain(|_| false);
        state.http1.suspend_spares();
        state.http2.suspend_spares();
    }

    /// Closes all the connections and ends the keepers, because a reload has replaced or removed the upstream.
    pub fn retire(&self) {
        self.state.lock().is_retired = true;
        self.clear();
        self.state.lock().wake_keepers();
    }

    /// Closes one idle connection to free its descriptor and memory. Returns whether there was one.
    pub fn drop_one(&self) -> bool {
        let mut state = self.state.lock();
        state.http1.close_one() || state.http2.close_one()
    }
}

impl PoolState {
    fn streams(&self, worker: usize, now: Moment) -> usize {
        self.http2.usable(worker, now).map(|connection| connection.streams()).sum()
    }

    fn note_stream(&mut self, worker: usize, now: Moment) {
        if self.http2.note_call(worker, self.streams(worker, now), now) {
            self.wake_keeper(worker);
        }
    }

    fn wake_keeper(&mut self, worker: usize) {
        if let Some(keeper) = self.keepers[worker].take() {
            keeper.wake();
        }
    }

    fn wake_keepers(&mut self) {
        for worker in 0..self.keepers.len() {
            self.wake_keeper(worker);
        }
    }
}
