//! The way to a gateway: connecting, and keeping connections for the next call.

mod connect;
mod count;
mod diagnosis;
mod framing;
pub mod http2;
mod lease;
mod link;
mod metered;
mod pool;
mod resolver;
mod source;
mod stream;
mod tcp;
mod tunnel;

use std::collections::HashMap;
use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

pub use connect::{ConnectError, ConnectFailure};
use connect::{Connected, Connector};
use count::Counted;
pub use count::open_connections;
use diagnosis::Stage;
pub use lease::{Lease, Version};
use link::Link;
pub use link::SendError;
use parking_lot::Mutex;
pub use pool::{Http1Lease, Pool};
pub use source::{Broken, Source};

use crate::clock;
use crate::config::UpstreamConfig;
use crate::http::causes;
use crate::policy::Moment;

/// A cause of failure is logged once in this time, however many calls meet it.
const REPEAT_CAUSE_AFTER: Duration = Duration::from_secs(10);
const MOST_CAUSES: usize = 8;

pub struct Upstream {
    pub config: UpstreamConfig,
    pub pool: Arc<Pool>,
    connector: Connector,
    /// The uptime at which ALPN last chose HTTP/1.1 over HTTP/2.
    declined_http2: Mutex<Option<Duration>>,
    logged_causes: Mutex<HashMap<String, Moment>>,
}

impl Upstream {
    pub fn new(config: UpstreamConfig, workers: usize) -> Self {
        let identity = config.tls.as_ref().and_then(|tls| tls.identity.as_ref());
        if let Some(Err(cause)) = identity.map(|identity| identity.check_chain_dates(jiff::Timestamp::now())) {
            tracing::error!(upstream = &*config.name, cause, "client_cert is not valid at this time");
        }
        let (pool, connector) = (Arc::new(Pool::new(workers)), Connector::new(&config));
        Self { config, pool, connector, declined_http2: Mutex::default(), logged_causes: Mutex::default() }
    }

    async fn open(&self, version: Version, deadline: Moment) -> Result<Connected, ConnectFailure> {
        let counted = Counted::new(version.connection_memory()).ok_or(ConnectFailure::Memory)?;
        let deadline = deadline.min(clock::now() + self.config.connect_timeout);
        self.connector.connect(&self.config, version, counted, deadline).await.map_err(
            |ConnectError { failure, cause }| {
                let likely_cause = match failure {
                    ConnectFailure::Tls => diagnosis::likely_cause(&*cause, Stage::Handshake),
                    _ => None,
                };
                self.log("cannot connect to the upstream", &*cause, likely_cause);
                failure
            },
        )
    }

    pub fn log_closed_at_once(&self, Http1Lease { link, .. }: &Http1Lease) {
        const EVENT: &str = "the upstream closed a new connection";
        match &link.ended_by {
            Some(cause) => self.log_cause(EVENT, cause),
            None => self.log_cause(EVENT, &std::io::Error::from(std::io::ErrorKind::UnexpectedEof)),
        }
    }

    /// For an error on a connection that had been established.
    pub fn log_cause(&self, event: &str, error: &(dyn Error + 'static)) {
        self.log(event, error, diagnosis::likely_cause(error, Stage::Established));
    }

    /// The errors of hyper, rustls and the system describe a fault without quoting what was sent or received.
    fn log(&self, event: &str, error: &(dyn Error + 'static), likely_cause: Option<String>) {
        let cause = causes(error).map(ToString::to_string).collect::<Vec<_>>().join(": ");
        let now = clock::now();
        let mut logged = self.logged_causes.lock();
        logged.retain(|_, at| now < *at + REPEAT_CAUSE_AFTER);
        // rustls's words for an expired certificate change every second.
        let key = likely_cause.as_ref().unwrap_or(&cause);
        if logged.len() < MOST_CAUSES && !logged.contains_key(key) {
            tracing::warn!(upstream = &*self.config.name, cause, likely_cause, "{event}");
            logged.insert(key.clone(), now);
        }
    }
}
