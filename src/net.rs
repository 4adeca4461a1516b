//! Listening sockets.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::net::{TcpListener, TcpSocket};

/// Room for a service that opens its whole pool at once.
pub const BACKLOG: u32 = 4096;
/// Accepting fails again at once for as long as descriptors are short.
pub const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(50);

pub fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let listen = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    listen().map_err(|cause| {
        io::Error::new(
            cause.kind(),
            format!("cannot listen on {address}: {cause}; see --help for the flags that choose another address"),
        )
    })
}
