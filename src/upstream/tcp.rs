//! Opens TCP to addresses that are already resolved: the upstream's, or its egress proxy's and then a tunnel.

use std::convert::Infallible;
use std::future::ready;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::time::Duration;

use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::dns::Name;
use tower::{Service, service_fn};

use super::error::{ConnectError, ConnectFailure, io_errors};
use super::tunnel;
use crate::config::UpstreamConfig;
use crate::net::Tcp;

pub async fn open(config: &UpstreamConfig, addresses: &[SocketAddr]) -> Result<Tcp, ConnectError> {
    let error = match open_any(config, addresses.to_vec()).await {
        Err(error) if lacks_local_address(&error) => error,
        opened => return opened,
    };
    // That error means either that local ports have run out, or that an address is IPv6 and this machine has none.
    let reachable: Vec<_> = addresses.iter().copied().filter(has_source_address).collect();
    if reachable.is_empty() {
        return Err(error);
    }
    match open_any(config, reachable).await {
        Err(error) if lacks_local_address(&error) => Err(ConnectError { failure: ConnectFailure::Resources, ..error }),
        opened => opened,
    }
}

async fn open_any(config: &UpstreamConfig, addresses: Vec<SocketAddr>) -> Result<Tcp, ConnectError> {
    // hyper-util's connector needs a resolver, so it gets one that returns the addresses which were looked up already.
    let resolver = service_fn(move |_: Name| ready(Ok::<_, Infallible>(addresses.clone().into_iter())));
    let mut tcp = HttpConnector::new_with_resolver(resolver);
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    // Keepalive finds a peer that died silently within half a minute, and keeps a NAT from forgetting a waiting call.
    tcp.set_keepalive(Some(Duration::from_secs(15)));
    tcp.set_keepalive_interval(Some(Duration::from_secs(5)));
    tcp.set_keepalive_retries(Some(3));
    // RFC 8305: a dead address costs a quarter of a second, and not its share of the timeout.
    tcp.set_connection_attempt_delay(Some(Duration::from_millis(250)));
    let origin = config.url.origin.clone();
    let opened = match &config.egress_proxy {
        None => tcp.call(origin).await.map_err(|error| ConnectFailure::Tcp.because(error))?.into_inner(),
        Some(proxy) => {
            let to_proxy =
                tcp.call(proxy.url.origin.clone()).await.map_err(|error| ConnectFailure::Tunnel.because(error))?;
            tunnel::open(to_proxy.into_inner(), proxy, origin).await?
        }
    };
    Ok(Tcp(opened))
}

fn lacks_local_address(error: &ConnectError) -> bool {
    io_errors(&*error.cause).any(|error| error.kind() == io::ErrorKind::AddrNotAvailable)
}

/// Returns whether this machine has an address from which to reach `address`. Connecting a UDP socket finds that out
/// without taking a TCP port or sending anything.
fn has_source_address(address: &SocketAddr) -> bool {
    let any: IpAddr = if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let connected = UdpSocket::bind((any, 0)).and_then(|socket| socket.connect((address.ip(), 1)));
    !connected.is_err_and(|error| error.kind() == io::ErrorKind::AddrNotAvailable)
}
