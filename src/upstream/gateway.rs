//! One upstream at run time. It finds each attempt a connection of the right HTTP version, from the pool or anew.

use std::collections::HashMap;
use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;

use super::connect::{Connected, Connector, Version};
use super::count::OpenConnection;
use super::diagnosis::{self, Stage};
use super::error::{ConnectError, ConnectFailure};
use super::http2::{self, Vacancy};
use super::pool::{Http1Lease, Pool};
use crate::clock;
use crate::config::{Protocol, UpstreamConfig};
use crate::http::causes;
use crate::policy::Moment;

/// A cause of failure is logged once in this time, however many calls meet it.
const REPEAT_CAUSE_AFTER: Duration = Duration::from_secs(10);
const MOST_CAUSES: usize = 8;

/// A gateway's settings and connections. A reload keeps it for as long as the settings stay the same.
pub struct Upstream {
    pub config: UpstreamConfig,
    pub pool: Arc<Pool>,
    connector: Connector,
    /// This is the uptime at which the gateway last chose HTTP/1.1 when it was offered HTTP/2 as well.
    declined_http2: Mutex<Option<Duration>>,
    logged_causes: Mutex<HashMap<String, Moment>>,
}

/// The right to send one request: a whole HTTP/1.1 connection, or one stream on an HTTP/2 connection.
pub enum Lease {
    Http1(Http1Lease),
    Http2(http2::StreamLease),
}

/// Marks an HTTP/2 connection as being opened. However the opening ends, dropping this wakes the calls that wait.
struct Opening<'a> {
    pool: &'a Pool,
    worker: usize,
    waiters: Arc<watch::Sender<Option<ConnectFailure>>>,
}

impl Upstream {
    pub fn new(config: UpstreamConfig, workers: usize) -> Self {
        let identity = config.tls.as_ref().and_then(|tls| tls.identity.as_ref());
        if let Some(Err(cause)) = identity.map(|identity| identity.check_chain_dates(jiff::Timestamp::now())) {
            tracing::error!(upstream = &*config.name, cause, "client_cert is not valid at this time");
        }
        Self {
            pool: Arc::new(Pool::new(workers)),
            connector: Connector::new(&config),
            config,
            declined_http2: Mutex::default(),
            logged_causes: Mutex::default(),
        }
    }

    /// Chooses the HTTP version for a call, from the upstream's `protocol` and what the caller sent.
    pub fn version_for(&self, is_http2_caller: bool, is_grpc: bool, has_large_head: bool) -> Version {
        let http2 = if has_large_head { Version::Http2Unshared } else { Version::Http2 };
        let may_negotiate = is_http2_caller && !has_large_head && self.config.tls.is_some();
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
            Version::Http1 => self.pool.lease(worker).map(Lease::Http1),
            Version::Http2Unshared => None,
            Version::Http2 | Version::Negotiated => self.pool.http2(worker).lease(clock::uptime()).map(Lease::Http2),
        }
    }

    /// Opens a connection, or waits for a stream on one that another call is opening.
    pub async fn connect(
        &self,
        worker: usize,
        mut version: Version,
        deadline: Moment,
    ) -> Result<Lease, ConnectFailure> {
        let mut opening = None;
        while matches!(version, Version::Http2 | Version::Negotiated) && opening.is_none() {
            let vacancy = self.pool.http2(worker).vacancy();
            match vacancy {
                Vacancy::Open(waiters) => opening = Some(Opening { pool: &self.pool, worker, waiters }),
                Vacancy::Await(mut other) => {
                    let _ = clock::before(deadline, other.changed()).await.ok_or(ConnectFailure::Timeout)?;
                    other.borrow().map_or(Ok(()), Err)?;
                    if version == Version::Negotiated && self.lacks_http2() {
                        version = Version::Http1;
                    }
                    if let Some(lease) = self.pooled(worker, version) {
                        return Ok(lease);
                    }
                }
            }
        }
        let has_full_time = deadline >= clock::now() + self.config.connect_timeout;
        match self.open(version, deadline).await {
            Ok(Connected::Http2(connection)) if version == Version::Http2Unshared => {
                Ok(Lease::Http2(Arc::new(connection).first_lease()))
            }
            Ok(Connected::Http2(connection)) => Ok(Lease::Http2(self.pool.adopt_http2(worker, connection))),
            Ok(Connected::Http1(connection)) => {
                if version == Version::Negotiated {
                    *self.declined_http2.lock() = Some(clock::uptime());
                }
                Ok(Lease::Http1(self.pool.adopt(worker, connection)))
            }
            Err(failure) => {
                // If this call only ran out of its own time, the calls that wait should still try for themselves.
                if let Some(opening) = opening.filter(|_| has_full_time || failure != ConnectFailure::Timeout) {
                    opening.waiters.send_replace(Some(failure));
                }
                Err(failure)
            }
        }
    }

    /// Logs an error on an established connection, unless the same cause was logged a moment ago.
    pub fn log_cause(&self, event: &str, error: &(dyn Error + 'static)) {
        self.log(event, error, diagnosis::likely_cause(error, Stage::Established));
    }

    fn lacks_http2(&self) -> bool {
        self.declined_http2.lock().is_some_and(|at| clock::uptime() < at + self.config.max_connection_age)
    }

    async fn open(&self, version: Version, deadline: Moment) -> Result<Connected, ConnectFailure> {
        let counted = OpenConnection::new(version.connection_memory()).ok_or(ConnectFailure::Memory)?;
        let deadline = deadline.min(clock::now() + self.config.connect_timeout);
        let connected = self.connector.connect(&self.config, version, counted, deadline).await;
        connected.map_err(|ConnectError { failure, cause }| {
            let likely_cause = diagnosis::likely_cause(&*cause, Stage::Handshake);
            self.log(
                "cannot connect to the upstream",
                &*cause,
                likely_cause.filter(|_| failure == ConnectFailure::Tls),
            );
            failure
        })
    }

    /// Logging these errors is safe: hyper, rustls and the system describe a fault without quoting any traffic.
    fn log(&self, event: &str, error: &(dyn Error + 'static), likely_cause: Option<String>) {
        let cause = causes(error).map(ToString::to_string).collect::<Vec<_>>().join(": ");
        let now = clock::now();
        let mut logged = self.logged_causes.lock();
        logged.retain(|_, at| now < *at + REPEAT_CAUSE_AFTER);
        // rustls's message for an expired certificate changes every second, so it would never count as a repeat.
        let key = likely_cause.as_ref().unwrap_or(&cause);
        if logged.len() < MOST_CAUSES && !logged.contains_key(key) {
            tracing::warn!(upstream = &*self.config.name, cause, likely_cause, "{event}");
            logged.insert(key.clone(), now);
        }
    }
}

impl Drop for Opening<'_> {
    fn drop(&mut self) {
        self.pool.http2(self.worker).opened(&self.waiters);
    }
}
