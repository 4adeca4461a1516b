//! An upstream's idle HTTP/1.1 connections and all its HTTP/2 ones. Each is kept only while the gateway should keep it too.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};

use super::http1::Http1Connection;
use super::http2;
use crate::clock;
use crate::policy::Moment;

/// Expired connections are closed this often. That only frees them sooner: each is checked again when it is taken.
const SWEEP_EVERY: Duration = Duration::from_secs(1);

pub struct Pool {
    /// Each worker has its own connections, because a socket belongs to the runtime that opened it.
    workers: Box<[WorkerPool]>,
}

#[derive(Default)]
struct WorkerPool {
    idle: Mutex<Vec<Idle>>,
    http2: Mutex<http2::Http2Pool>,
    swept: AtomicBool,
}

struct Idle {
    connection: Box<Http1Connection>,
    since: Moment,
    /// This is `since` as an uptime. It counts breakerd's own pauses too, as the gateway's idle timer does.
    since_uptime: Duration,
}

/// A connection that one attempt has to itself. Dropping the lease closes the connection.
pub struct Http1Lease {
    pub connection: Box<Http1Connection>,
    pool: Arc<Pool>,
    worker: usize,
}

impl Http1Lease {
    /// Returns the connection to the pool. It must have no request under way, and this must run on the same worker.
    pub fn release(self) {
        self.pool.put(self.worker, self.connection);
    }
}

impl Idle {
    /// Returns whether the connection may be reused. One that the gateway just closed may pass, and hands its request back.
    fn is_good(&self, uptime: Duration) -> bool {
        uptime < self.connection.retires_at.min(self.since_uptime + self.connection.idle_timeout)
            && self.connection.is_idle()
    }
}

impl Pool {
    pub fn new(workers: usize) -> Self {
        Self { workers: (0..workers).map(|_| WorkerPool::default()).collect() }
    }

    /// Takes the most recently used connection, which is the least likely to be closing as we write to it.
    pub fn lease(self: &Arc<Self>, worker: usize) -> Option<Http1Lease> {
        let uptime = clock::uptime();
        let mut idle = self.workers[worker].idle.lock();
        let connection =
            std::iter::from_fn(|| idle.pop()).find_map(|idle| idle.is_good(uptime).then_some(idle.connection))?;
        Some(self.adopt(worker, connection))
    }

    pub fn adopt(self: &Arc<Self>, worker: usize, connection: Box<Http1Connection>) -> Http1Lease {
        Http1Lease { connection, pool: self.clone(), worker }
    }

    fn put(self: &Arc<Self>, worker: usize, mut connection: Box<Http1Connection>) {
        if let Some(buffers) = &connection.tls_buffers {
            buffers.release();
        }
        let clock::Reading { now: since, uptime: since_uptime } = clock::read();
        if since_uptime < connection.retires_at && (connection.is_idle() || connection.is_usable()) {
            self.workers[worker].idle.lock().push(Idle { connection, since, since_uptime });
            self.keep_swept(worker);
        }
    }

    pub(super) fn http2(&self, worker: usize) -> MutexGuard<'_, http2::Http2Pool> {
        self.workers[worker].http2.lock()
    }

    pub(super) fn adopt_http2(
        self: &Arc<Self>,
        worker: usize,
        connection: http2::Http2Connection,
    ) -> http2::StreamLease {
        self.keep_swept(worker);
        self.http2(worker).adopt(connection)
    }

    fn keep_swept(self: &Arc<Self>, worker: usize) {
        let swept = &self.workers[worker].swept;
        if !swept.load(Relaxed) {
            swept.store(true, Relaxed);
            tokio::spawn(sweep_until_empty(Arc::downgrade(self), worker));
        }
    }

    /// Drops the connections that have been silent since `moment`. Whatever silently broke one has likely broken them all.
    pub fn drop_idle_since(&self, moment: Moment) {
        for own in &self.workers {
            own.idle.lock().retain(|idle| idle.since > moment);
            own.http2.lock().retire_silent_since(moment);
        }
    }

    pub fn clear(&self) {
        self.drop_idle_since(Moment::MAX);
    }

    /// Closes one idle connection to free its descriptor and memory. Returns whether there was one.
    pub fn drop_one(&self) -> bool {
        self.workers.iter().any(|own| own.idle.lock().pop().is_some() || own.http2.lock().drop_one())
    }
}

async fn sweep_until_empty(pool: Weak<Pool>, worker: usize) {
    loop {
        tokio::time::sleep(SWEEP_EVERY).await;
        let Some(pool) = pool.upgrade() else { return };
        let own = &pool.workers[worker];
        let uptime = clock::uptime();
        let mut idle = own.idle.lock();
        idle.retain_mut(|idle| idle.connection.is_usable() && idle.is_good(uptime));
        let mut http2 = own.http2.lock();
        http2.sweep(uptime);
        if idle.is_empty() && http2.is_empty() {
            return own.swept.store(false, Relaxed);
        }
    }
}
