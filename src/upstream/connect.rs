//! Opens a connection: DNS, TCP and TLS. No byte of a request is written here, so every failure means that nothing was sent.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use rustls::ProtocolVersion;
use tokio_rustls::TlsConnector;

use super::count::OpenConnection;
use super::error::{ConnectError, ConnectFailure};
use super::handshakes::Handshake;
use super::http1::Http1Connection;
use super::resolver::{Resolved, Resolver};
use super::socket::{Transport, UpstreamSocket};
use super::tls_buffers::EncryptedSocket;
use super::{http2, tcp};
use crate::config::UpstreamConfig;
use crate::net::Tcp;
use crate::policy::memory::{BUSY_HTTP2_CONNECTION, GATEWAY_SIDE, HTTP2_CONNECTION};
use crate::{clock, tls};

/// A DNS look-up is waited for this long at most, when there are earlier addresses to fall back on.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(1);
/// A connection is used for this long if its address was already older than `max_connection_age`.
const STALE_ADDRESS_AGE: Duration = Duration::from_secs(10);
/// At most this many encrypted bytes wait in memory for a gateway that isn't reading.
const TLS_RECORD: usize = 16 << 10;

/// The HTTP version that a call needs from its connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    Http1,
    Http2,
    /// The call gets an HTTP/2 connection of its own, because nginx ends a whole connection for one large header.
    Http2Unshared,
    /// Both versions are offered in the TLS handshake, and the gateway chooses.
    Negotiated,
}

impl Version {
    pub fn is_http2(self) -> bool {
        matches!(self, Self::Http2 | Self::Http2Unshared)
    }

    /// Returns the bytes that a new connection of this version reserves.
    pub fn connection_memory(self) -> usize {
        GATEWAY_SIDE + if self == Self::Http1 { 0 } else { HTTP2_CONNECTION + BUSY_HTTP2_CONNECTION }
    }
}

pub enum Connected {
    Http1(Box<Http1Connection>),
    Http2(http2::Http2Connection),
}

impl Connected {
    pub fn version(&self) -> Version {
        match self {
            Self::Http1(_) => Version::Http1,
            Self::Http2(_) => Version::Http2,
        }
    }
}

pub struct Connector {
    /// This resolves the egress proxy's name if there is one, because that proxy resolves the gateway's.
    resolver: Arc<Resolver>,
    /// All of an upstream's connections share this, so that TLS sessions resume.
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
        counted: OpenConnection,
        handshake: &Handshake<'_>,
    ) -> Result<Connected, ConnectError> {
        let certificate_ends = client_certificate_ends(config)?;
        let resolved = self.resolve(config, handshake).await?;
        let (tcp, resolved_at) = open(config, resolved, handshake).await?;
        let mut is_tls13 = false;
        let mut tls_buffers = None;
        let mut is_http2 = version.is_http2();
        let transport: Box<dyn Transport> = match self.tls.as_ref().zip(config.tls.as_ref()) {
            None => Box::new(tcp),
            Some((connector, tls)) => {
                let socket = EncryptedSocket::new(tcp);
                let starting = connector.with_alpn(alpn(version)).connect(tls.server_name.clone(), socket);
                let started = handshake.step("timed out in the TLS handshake", starting).await?;
                let mut stream = started.map_err(|error| ConnectFailure::Tls.because(error))?;
                stream.get_mut().1.set_buffer_limit(Some(TLS_RECORD));
                is_tls13 = stream.get_ref().1.protocol_version() == Some(ProtocolVersion::TLSv1_3);
                is_http2 |= stream.get_ref().1.alpn_protocol() == Some(b"h2");
                tls_buffers = (!is_http2).then(|| stream.get_mut().0.count_buffers());
                Box::new(stream)
            }
        };
        // The age counts from the look-up, so that falling back on an old address doesn't put off a change in DNS.
        let address_ends = (resolved_at + config.max_connection_age).max(clock::uptime() + STALE_ADDRESS_AGE);
        let retires_at = (clock::uptime() + config.max_connection_age).min(address_ends).min(certificate_ends);
        if is_http2 {
            let starting = http2::Http2Connection::over(
                UpstreamSocket::http2(transport),
                retires_at,
                config.idle_timeout,
                counted,
            );
            let connection = handshake.step("timed out waiting for HTTP/2's settings", starting).await?;
            return connection.map(Connected::Http2).map_err(|error| match error.kind() {
                // This is a TLS alert. Under TLS 1.3, the gateway refuses a client certificate only now.
                io::ErrorKind::InvalidData => ConnectFailure::Tls.because(error),
                _ => ConnectFailure::Http2.because(format!("HTTP/2 did not start: {error}")),
            });
        }
        let connection = Http1Connection::over(UpstreamSocket::http1(transport), config, counted).await;
        let mut connection = connection.map_err(|error| ConnectFailure::Tcp.because(error))?;
        connection.may_be_in_handshake = is_tls13;
        connection.tls_buffers = tls_buffers;
        connection.age.retires_at = retires_at;
        Ok(Connected::Http1(connection))
    }

    async fn resolve(&self, config: &UpstreamConfig, handshake: &Handshake<'_>) -> Result<Resolved, ConnectError> {
        let timeout = LOOKUP_TIMEOUT.min(handshake.time_left() / 3);
        let resolving = self.resolver.resolve(&config.name, timeout);
        let resolved = handshake.step("timed out resolving the name", resolving).await?;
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
        Version::Http2 | Version::Http2Unshared => &["h2"],
        Version::Negotiated => &["h2", "http/1.1"],
    };
    names.iter().map(|&name| name.into()).collect()
}

/// Opens TCP, and also returns the uptime of the DNS look-up whose address it used.
async fn open(
    config: &UpstreamConfig,
    Resolved { addresses, pending }: Resolved,
    handshake: &Handshake<'_>,
) -> Result<(Tcp, Duration), ConnectError> {
    let stage = match config.egress_proxy {
        Some(_) => "timed out waiting for the egress proxy",
        None => "timed out opening TCP",
    };
    let error = match handshake.step(stage, tcp::open(config, &addresses.list)).await? {
        Ok(tcp) => return Ok((tcp, addresses.as_of)),
        Err(error) => error,
    };
    // The gateway may have moved, which the slow look-up will tell.
    let Some(mut lookup) = pending else { return Err(error) };
    let Ok(Ok(newer)) = handshake.step(stage, lookup.result()).await else { return Err(error) };
    Ok((handshake.step(stage, tcp::open(config, &newer.list)).await??, newer.as_of))
}

/// Returns the uptime at which the client certificate expires, or an error if it is out of date now.
///
/// We check this ourselves, because under TLS 1.3 the gateway would say so only after a request had been written.
fn client_certificate_ends(config: &UpstreamConfig) -> Result<Duration, ConnectError> {
    let Some(identity) = config.tls.as_ref().and_then(|tls| tls.identity.as_ref()) else { return Ok(Duration::MAX) };
    let now = Timestamp::now();
    identity.check_dates(now).map_err(|cause| ConnectFailure::Tls.because(cause))?;
    Ok(clock::uptime() + identity.leaf.not_after.duration_since(now).unsigned_abs())
}
