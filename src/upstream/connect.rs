//! DNS, TCP and TLS. No byte of a request is written here, so every failure means that nothing was sent.

use std::error::Error;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use rustix::io::Errno;
use rustls::ProtocolVersion;
use tokio::time::timeout_at;
use tokio_rustls::TlsConnector;

use super::count::Counted;
use super::link::Link;
use super::metered::{Allowance, Metered};
use super::resolver::{Resolved, Resolver};
use super::stream::{Stream, Transport};
use super::{Version, http2, tcp};
use crate::config::UpstreamConfig;
use crate::net::Tcp;
use crate::policy::Moment;
use crate::{clock, tls};

/// The longest wait for a look-up when there are earlier addresses to use.
const LOOKUP_PATIENCE: Duration = Duration::from_secs(1);
/// How long a connection is used if its address was older than `max_connection_age` to begin with.
const STALE_ADDRESS_AGE: Duration = Duration::from_secs(10);
/// The most that waits, encrypted, for a gateway that isn't reading.
const TLS_RECORD: usize = 16 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConnectFailure {
    Dns,
    Tcp,
    Tunnel,
    Tls,
    /// It sent no settings, or something else in their place.
    Http2,
    Timeout,
    /// This machine is out of descriptors, local ports, threads or memory: no fault of the upstream's.
    Resources,
    /// There is no room within `max_memory`.
    Memory,
}

pub enum Connected {
    Http1(Box<Link>),
    Http2(http2::Connection),
}

pub struct ConnectError {
    pub failure: ConnectFailure,
    pub cause: Box<dyn Error + Send + Sync>,
}

impl ConnectFailure {
    pub(super) fn because(self, cause: impl Into<Box<dyn Error + Send + Sync>>) -> ConnectError {
        let cause = cause.into();
        let is_ours = crate::http::causes(&*cause).filter_map(|error| error.downcast_ref()).any(is_shortage);
        ConnectError { failure: if is_ours { Self::Resources } else { self }, cause }
    }
}

pub(super) fn is_shortage(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE | Errno::NOBUFS | Errno::NOMEM))
}

pub struct Connector {
    /// For the egress proxy's name if there is one, since the proxy resolves the upstream's.
    resolver: Arc<Resolver>,
    /// One for all of an upstream's connections, so that sessions resume.
    tls: Option<TlsConnector>,
}

impl Connector {
    pub fn new(config: &UpstreamConfig) -> Self {
        let first_hop = config.egress_proxy.as_ref().map_or(&config.url, |proxy| &proxy.url);
        Self { resolver: Resolver::of(first_hop.host()), tls: config.tls.as_ref().map(tls::connector) }
    }

    pub async fn connect(
        &self,
        config: &UpstreamConfig,
        version: Version,
        counted: Counted,
        deadline: Moment,
    ) -> Result<Connected, ConnectError> {
        let certificate_ends = client_certificate_ends(config)?;
        let resolved = self.resolve(config, deadline).await?;
        let (tcp, resolved_at) = open(config, resolved, deadline).await?;
        let allowance = Allowance::unlimited();
        let tcp = Metered { tcp, allowance: allowance.clone() };
        let (mut is_tls13, mut is_http2) = (false, version.is_http2());
        let transport: Box<dyn Transport> = match self.tls.as_ref().zip(config.tls.as_ref()) {
            None => Box::new(tcp),
            Some((connector, tls)) => {
                let handshake = connector.with_alpn(alpn(version)).connect(tls.server_name.clone(), tcp);
                let handshake = within(deadline, "timed out in the TLS handshake", handshake).await?;
                let mut stream = handshake.map_err(|error| ConnectFailure::Tls.because(error))?;
                stream.get_mut().1.set_buffer_limit(Some(TLS_RECORD));
                is_tls13 = stream.get_ref().1.protocol_version() == Some(ProtocolVersion::TLSv1_3);
                is_http2 |= stream.get_ref().1.alpn_protocol() == Some(b"h2");
                Box::new(stream)
            }
        };
        // Counted from the look-up, so that an earlier address doesn't put off a change in DNS.
        let address_ends = (resolved_at + config.max_connection_age).max(clock::uptime() + STALE_ADDRESS_AGE);
        let retires = (clock::uptime() + config.max_connection_age).min(address_ends).min(certificate_ends);
        if is_http2 {
            let handshake = http2::Connection::over(Stream::http2(transport), retires, config.idle_timeout, counted);
            let connection = within(deadline, "timed out waiting for HTTP/2's settings", handshake).await?;
            return connection.map(Connected::Http2).map_err(|error| match error.kind() {
                // rustls's alerts: under TLS 1.3, a client certificate is refused only now.
                io::ErrorKind::InvalidData => ConnectFailure::Tls.because(error),
                _ => ConnectFailure::Http2.because(format!("HTTP/2 did not start: {error}")),
            });
        }
        let link = Link::over(Stream::http1(transport), allowance, config, counted).await;
        let mut link = link.map_err(|error| ConnectFailure::Tcp.because(error))?;
        link.may_be_in_handshake = is_tls13;
        link.retires = retires;
        Ok(Connected::Http1(link))
    }

    async fn resolve(&self, config: &UpstreamConfig, deadline: Moment) -> Result<Resolved, ConnectError> {
        let patience = LOOKUP_PATIENCE.min(deadline.saturating_sub(clock::now()) / 3);
        let resolving = self.resolver.resolve(&config.name, patience);
        let resolved = within(deadline, "timed out resolving the name", resolving).await?;
        resolved.map_err(|error| match config.egress_proxy {
            _ if error.is_shortage() => ConnectFailure::Resources.because(error),
            Some(_) => ConnectFailure::Tunnel.because(error),
            None => ConnectFailure::Dns.because(error),
        })
    }
}

fn alpn(version: Version) -> Vec<Vec<u8>> {
    let names: &[&str] = match version {
        Version::Http1 => &["http/1.1"],
        Version::Http2 | Version::Http2Alone => &["h2"],
        Version::Either => &["h2", "http/1.1"],
    };
    names.iter().map(|&name| name.into()).collect()
}

/// Also gives the uptime of the look-up whose address was used.
async fn open(
    config: &UpstreamConfig,
    Resolved { addresses, pending }: Resolved,
    deadline: Moment,
) -> Result<(Tcp, Duration), ConnectError> {
    let stage = match config.egress_proxy {
        Some(_) => "timed out waiting for the egress proxy",
        None => "timed out opening TCP",
    };
    let error = match within(deadline, stage, tcp::open(config, &addresses.list)).await? {
        Ok(tcp) => return Ok((tcp, addresses.as_of)),
        Err(error) => error,
    };
    // The gateway may have moved, which the slow look-up will tell.
    let Some(mut lookup) = pending else { return Err(error) };
    let Ok(Ok(newer)) = timeout_at(clock::instant(deadline), lookup.result()).await else { return Err(error) };
    Ok((within(deadline, stage, tcp::open(config, &newer.list)).await??, newer.as_of))
}

/// An uptime. Fails if the certificate is out of date now: under TLS 1.3 the gateway would say so only after a request is written.
fn client_certificate_ends(config: &UpstreamConfig) -> Result<Duration, ConnectError> {
    let Some(identity) = config.tls.as_ref().and_then(|tls| tls.identity.as_ref()) else { return Ok(Duration::MAX) };
    let now = Timestamp::now();
    identity.check_dates(now).map_err(|cause| ConnectFailure::Tls.because(cause))?;
    Ok(clock::uptime() + identity.leaf.not_after.duration_since(now).unsigned_abs())
}

async fn within<T>(deadline: Moment, stage: &'static str, step: impl Future<Output = T>) -> Result<T, ConnectError> {
    timeout_at(clock::instant(deadline), step).await.map_err(|_| ConnectFailure::Timeout.because(stage))
}
