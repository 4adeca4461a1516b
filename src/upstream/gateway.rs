//! One upstream at run time. It finds each attempt a connection of the right HTTP version, from the pool or anew.

use std::error::Error;
use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::watch;

use super::cause_log::CauseLog;
use super::connect::{Connected, Connector, Version};
use super::count::{OpenConnection, has_room_for_spare};
use super::diagnosis::{self, Stage};
use super::error::{ConnectError, ConnectFailure};
use super::handshakes::Handshakes;
use super::http2::{Openings, Vacancy};
use super::keeper;
use super::lease::{Lease, LeaseOrigin};
use super::pool::{Pool, Waited};
use crate::clock;
use crate::config::{Protocol, UpstreamConfig};
use crate::policy::Moment;
use crate::policy::handshakes::ConnectWait;
use crate::policy::pool::Loss;

/// A call that is opening a connection may have to pass over those that become idle, but only for this long. That is less
/// than the time for which any idle connection is trusted, so the one that it passed over is still there.
const PASS_OVER_FOR: Duration = Duration::from_millis(500);
const CALL_FAILED: &str = "cannot connect to the upstream";

/// A gateway's settings and connections. A reload keeps it for as long as the settings stay the same.
pub struct Upstream {
    pub config: UpstreamConfig,
    pub pool: Arc<Pool>,
    connector: Connector,
    /// The upstream that a reload replaced shares these, because its handshakes may still be queued at the gateway.
    pub(super) handshakes: Arc<Handshakes>,
    workers: Box<[UpstreamWorker]>,
    /// This is the uptime at which the gateway last chose HTTP/1.1 when it was offered HTTP/2 as well.
    declined_http2: Mutex<Option<Duration>>,
    causes: CauseLog,
}

#[derive(Default)]
struct UpstreamWorker {
    /// This is the worker's runtime. It is set at the worker's first connection, when its keeper starts.
    runtime: OnceLock<Handle>,
    http2_openings: Mutex<Openings>,
}

/// Marks an HTTP/2 connection as being opened. However the opening ends, dropping this wakes the calls that wait.
struct Opening<'a> {
    openings: &'a Mutex<Openings>,
    waiters: Arc<watch::Sender<Option<ConnectFailure>>>,
}

impl Upstream {
    /// Makes an upstream, which replaces `earlier` in a reload.
    pub fn new(config: UpstreamConfig, workers: usize, earlier: Option<&Self>) -> Arc<Self> {
        let identity = config.tls.as_ref().and_then(|tls| tls.identity.as_ref());
        if let Some(Err(cause)) = identity.map(|identity| identity.check_chain_dates(jiff::Timestamp::now())) {
            tracing::error!(upstream = &*config.name, cause, "client_cert is not valid at this time");
        }
        let earlier = earlier.filter(|Self { config: old, .. }| {
            (&config.url, &config.egress_proxy, config.protocol) == (&old.url, &old.egress_proxy, old.protocol)
        });
        let upstream = Arc::new(Self {
            pool: Arc::new(Pool::new(&config, workers)),
            connector: Connector::new(&config),
            handshakes: earlier.map(|earlier| earlier.handshakes.clone()).unwrap_or_default(),
            workers: (0..workers).map(|_| UpstreamWorker::default()).collect(),
            declined_http2: Mutex::default(),
            causes: CauseLog::new(config.name.clone()),
            config,
        });
        if let Some(earlier) = earlier {
            upstream.succeed(earlier);
        }
        upstream
    }

    /// Carries on from an upstream that had the same way to the gateway. What was learned stays known, and the first
    /// payment after a change of certificate finds a connection ready.
    fn succeed(self: &Arc<Self>, earlier: &Self) {
        self.pool.inherit(&earlier.pool);
        for (worker, earlier) in earlier.workers.iter().enumerate() {
            if let Some(runtime) = earlier.runtime.get() {
                self.start_keeper(worker, runtime);
            }
        }
    }

    /// Chooses the HTTP version for a call, from the upstream's `protocol` and what the caller sent.
    pub fn version_for(&self, is_http2_caller: bool, is_grpc: bool, is_head_oversized: bool) -> Version {
        let http2 = if is_head_oversized { Version::Http2Unshared } else { Version::Http2 };
        let may_negotiate = is_http2_caller && !is_head_oversized && self.config.tls.is_some();
        match self.config.protocol {
            Protocol::Http2 => http2,
            Protocol::Auto if is_grpc => http2,
            Protocol::Auto if may_negotiate && !self.lacks_http2() => Version::Negotiated,
            Protocol::Auto | Protocol::Http1 => Version::Http1,
        }
    }

    /// Returns a lease on a connection that is already open, if there is one.
    pub fn pooled(&self, worker: usize, version: Version) -> Option<Lease> {
        match version {
            Version::Http1 => self.pool.begin_http1_call(worker).lease().ok().map(Lease::Http1),
            Version::Http2Unshared => None,
            Version::Http2 | Version::Negotiated => self.pool.lease_stream(worker).map(Lease::Http2),
        }
    }

    /// Opens a connection, unless another becomes free first, or another call is opening one that they can share.
    ///
    /// `start` and `deadline` are the moments at which the route's `timeout` begins and ends for this call. A call that is
    /// in a moving queue of handshakes gives up halfway between them.
    pub async fn connect(
        self: &Arc<Self>,
        worker: usize,
        mut version: Version,
        start: Moment,
        deadline: Moment,
    ) -> Result<Lease, ConnectFailure> {
        self.start_keeper(worker, &Handle::current());
        let openings = &self.workers[worker].http2_openings;
        let mut opening = None;
        let mut wait = self.begin_wait(start, deadline);
        while matches!(version, Version::Http2 | Version::Negotiated) && opening.is_none() {
            let vacancy = openings.lock().vacancy();
            match vacancy {
                Vacancy::Open(waiters) => opening = Some(Opening { openings, waiters }),
                Vacancy::Await(mut other) => {
                    wait.is_queued = true;
                    let _ = self.handshakes.behind_others(wait, other.changed()).await?;
                    other.borrow().map_or(Ok(()), Err)?;
                    if version == Version::Negotiated && self.lacks_http2() {
                        version = Version::Http1;
                    }
                    if let Some(lease) = self.pooled(worker, version) {
                        return Ok(lease);
                    }
                    wait.arrived = clock::now();
                }
            }
        }
        if version == Version::Http1 {
            return self.connect_http1(worker, wait).await;
        }
        let has_full_time = deadline >= wait.arrived + self.config.connect_timeout;
        // This is boxed so that the calls that only wait in a queue don't carry a TLS handshake's state.
        match Box::pin(self.clone().open(version, wait, CALL_FAILED)).await {
            Ok(connected) => Ok(self.adopt(worker, version, connected)),
            Err(failure) => {
                // If this call only ran out of its own time, the calls that wait should still try for themselves.
                let is_own = failure == ConnectFailure::Queue || failure == ConnectFailure::Timeout && !has_full_time;
                if let Some(opening) = opening.filter(|_| !is_own) {
                    opening.waiters.send_replace(Some(failure));
                }
                Err(failure)
            }
        }
    }

    /// Opens an HTTP/1.1 connection. If another becomes idle first, the call takes that, and its own becomes a spare.
    async fn connect_http1(self: &Arc<Self>, worker: usize, wait: ConnectWait) -> Result<Lease, ConnectFailure> {
        let permit = pin!(self.handshakes.permit(wait));
        let (call, permit) = match self.pool.begin_http1_call(worker).lease_during(permit, || None).await {
            Waited::Leased(lease) => return Ok(Lease::Http1(lease)),
            Waited::Finished(call, permit) => (call, permit?),
        };
        let upstream = self.clone();
        let mut opening = Box::pin(async move {
            let _permit = permit;
            upstream.open(Version::Http1, wait, CALL_FAILED).await
        });
        let passes_over_until = || {
            let until = wait.arrived + PASS_OVER_FOR;
            (clock::now() < until && !self.pool.may_adopt_opening(worker)).then_some(until)
        };
        match call.lease_during(&mut opening, passes_over_until).await {
            Waited::Leased(lease) => {
                if has_room_for_spare() {
                    self.pool.adopt_opening(worker);
                    tokio::spawn(keeper::finish_spare(self.clone(), worker, Version::Http1, opening));
                }
                Ok(Lease::Http1(lease))
            }
            Waited::Finished(call, connected) => {
                // The lease counts the call from here on, and counting it twice would make a quiet upstream look busy.
                drop(call);
                Ok(self.adopt(worker, Version::Http1, connected?))
            }
        }
    }

    /// Leases a connection that a call has opened, asking for `version`.
    fn adopt(&self, worker: usize, version: Version, connected: Connected) -> Lease {
        match connected {
            Connected::Http2(connection) if version == Version::Http2Unshared => {
                Lease::Http2(Arc::new(connection).first_lease())
            }
            Connected::Http2(connection) => {
                self.workers[worker].http2_openings.lock().stream_limit = Some(connection.limit());
                Lease::Http2(self.pool.adopt_http2(worker, connection))
            }
            Connected::Http1(connection) => {
                if version == Version::Negotiated {
                    *self.declined_http2.lock() = Some(clock::uptime());
                }
                Lease::Http1(self.pool.begin_http1_call(worker).adopt(connection))
            }
        }
    }

    /// Notes that a request had a response from the gateway.
    pub fn note_response(&self, origin: LeaseOrigin) {
        self.pool.note_response(origin.version, origin.idle.unwrap_or_default());
    }

    /// Notes that a request had no response, which may be because its connection had been idle for too long.
    pub fn note_loss(&self, origin: LeaseOrigin, loss: Loss) {
        let idle = origin.idle.unwrap_or_default();
        if let Some(limit) = self.pool.note_loss(origin.version, idle, loss) {
            tracing::warn!(
                upstream = &*self.config.name,
                idle_ms = idle.duration.as_millis() as u64,
                limit_ms = limit.as_millis() as u64,
                "a call was lost on a connection that had been idle, so connections are now replaced sooner"
            );
        }
    }

    /// Logs an error on an established connection, unless the same cause was logged a moment ago.
    pub fn log_cause(&self, event: &str, error: &(dyn Error + 'static)) {
        self.causes.warn(event, error, diagnosis::likely_cause(error, Stage::Established));
    }

    fn lacks_http2(&self) -> bool {
        self.declined_http2.lock().is_some_and(|at| clock::uptime() < at + self.config.max_connection_age)
    }

    fn start_keeper(self: &Arc<Self>, worker: usize, runtime: &Handle) {
        self.workers[worker].runtime.get_or_init(|| {
            runtime.spawn(keeper::keep(self.clone(), worker));
            runtime.clone()
        });
    }

    pub(super) fn is_opening_http2(&self, worker: usize) -> bool {
        !self.workers[worker].http2_openings.lock().is_empty()
    }

    pub(super) fn begin_wait(&self, call_start: Moment, call_deadline: Moment) -> ConnectWait {
        let (connect_timeout, is_queued) = (self.config.connect_timeout, self.handshakes.have_queue());
        ConnectWait { call_start, call_deadline, arrived: clock::now(), connect_timeout, is_queued }
    }

    /// Opens a connection within the time that `wait` allows. A failure is logged as `event`.
    pub(super) async fn open(
        self: Arc<Self>,
        version: Version,
        wait: ConnectWait,
        event: &'static str,
    ) -> Result<Connected, ConnectFailure> {
        loop {
            let counted = OpenConnection::new(version.connection_memory()).ok_or(ConnectFailure::Memory)?;
            let handshake = self.handshakes.begin(wait);
            let ConnectError { failure, cause } =
                match self.connector.connect(&self.config, version, counted, &handshake).await {
                    Err(error) => error,
                    Ok(connected) => {
                        if let Some(took) = handshake.note_success() {
                            self.pool.note_handshake(connected.version(), took);
                        }
                        return Ok(connected);
                    }
                };
            // This repeats once at most, since a refusal leaves no scouts.
            let has_closed_scouts = failure != ConnectFailure::Queue && self.pool.note_refusal(version);
            if !has_closed_scouts || failure == ConnectFailure::Timeout {
                let likely_cause = diagnosis::likely_cause(&*cause, Stage::Handshake);
                self.causes.warn(event, &*cause, likely_cause.filter(|_| failure == ConnectFailure::Tls));
                return Err(failure);
            }
        }
    }
}

impl Drop for Opening<'_> {
    fn drop(&mut self) {
        self.openings.lock().opened(&self.waiters);
    }
}
