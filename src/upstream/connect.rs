//! DNS, TCP and TLS. No byte of a request is written here, so every failure means that nothing was sent.

use std::error::Error;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use rustix::io::Errno;
use rustls::ClientConfig;
use rustls::sign::SingleCertAndKey;
use tokio::time::timeout_at;
use tokio_rustls::TlsConnector;
use tower_service::Service;

use super::link::{Counted, Link};
use super::stream::{Stream, Transport};
use crate::clock;
use crate::config::UpstreamConfig;
use crate::net::Tcp;
use crate::policy::Moment;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConnectFailure {
    Dns,
    Tcp,
    Tunnel,
    Tls,
    Timeout,
    /// This machine is out of descriptors or memory: no fault of the upstream's.
    Resources,
}

pub struct ConnectError {
    pub failure: ConnectFailure,
    pub cause: Box<dyn Error + Send + Sync>,
}

impl ConnectFailure {
    fn because(self, cause: impl Into<Box<dyn Error + Send + Sync>>) -> ConnectError {
        let cause = cause.into();
        let errno = super::causes(&*cause).find_map(|error| Errno::from_io_error(error.downcast_ref::<io::Error>()?));
        let ours = matches!(errno, Some(Errno::MFILE | Errno::NFILE | Errno::NOBUFS | Errno::NOMEM));
        ConnectError { failure: if ours { Self::Resources } else { self }, cause }
    }
}

pub struct Connector {
    tcp: HttpConnector,
    /// One for all of an upstream's connections, so that sessions resume.
    tls: Option<TlsConnector>,
}

impl Connector {
    pub fn new(config: &UpstreamConfig) -> Self {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        // Finds a peer that died silently within half a minute, and keeps a NAT from forgetting a waiting call.
        tcp.set_keepalive(Some(Duration::from_secs(15)));
        tcp.set_keepalive_interval(Some(Duration::from_secs(5)));
        tcp.set_keepalive_retries(Some(3));
        // RFC 8305: a dead address costs a quarter of a second, and not its share of the timeout.
        tcp.set_connection_attempt_delay(Some(Duration::from_millis(250)));
        let tls = config.tls.as_ref().map(|tls| {
            let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
            // The first use gathers entropy, which takes tens of milliseconds that the first call shouldn't pay.
            let _ = provider.secure_random.fill(&mut [0]);
            let builder = ClientConfig::builder_with_provider(provider)
                .with_safe_default_protocol_versions()
                .expect("the default provider supports the default versions")
                .with_root_certificates(tls.roots.clone());
            let mut client = match tls.identity.clone() {
                Some(identity) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity))),
                None => builder.with_no_client_auth(),
            };
            client.alpn_protocols = vec![b"http/1.1".to_vec()];
            TlsConnector::from(Arc::new(client))
        });
        Self { tcp, tls }
    }

    pub async fn connect(&self, config: &UpstreamConfig, deadline: Moment) -> Result<Box<Link>, ConnectError> {
        let (deadline, counted) = (clock::instant(deadline), Counted::new());
        let stage = match config.egress_proxy {
            Some(_) => "timed out waiting for the egress proxy",
            None => "timed out resolving the name or opening TCP",
        };
        let tcp =
            timeout_at(deadline, self.open(config)).await.map_err(|_| ConnectFailure::Timeout.because(stage))??;
        let transport: Box<dyn Transport> = match self.tls.as_ref().zip(config.tls.as_ref()) {
            None => Box::new(tcp),
            Some((connector, tls)) => Box::new(
                timeout_at(deadline, connector.connect(tls.server_name.clone(), tcp))
                    .await
                    .map_err(|_| ConnectFailure::Timeout.because("timed out in the TLS handshake"))?
                    .map_err(|error| ConnectFailure::Tls.because(error))?,
            ),
        };
        Link::over(Stream::new(transport), config, counted).await.map_err(|error| ConnectFailure::Tcp.because(error))
    }

    /// Resolves the name anew each time.
    async fn open(&self, config: &UpstreamConfig) -> Result<Tcp, ConnectError> {
        let origin = config.url.origin.clone();
        let opened = match &config.egress_proxy {
            // hyper-util doesn't export its error's type.
            None => self.tcp.clone().call(origin).await.map_err(|error| match error.to_string().starts_with("dns") {
                true => ConnectFailure::Dns.because(error),
                false => ConnectFailure::Tcp.because(error),
            }),
            Some(proxy) => {
                let tunnel = Tunnel::new(proxy.url.origin.clone(), self.tcp.clone());
                let mut tunnel = proxy.authorization.iter().cloned().fold(tunnel, Tunnel::with_auth);
                tunnel.call(origin).await.map_err(|error| ConnectFailure::Tunnel.because(error))
            }
        };
        Ok(Tcp(opened?.into_inner()))
    }
}
