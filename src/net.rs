//! Sockets, as every part of breakerd wants them.

use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpSocket, TcpStream};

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

/// Up to this size, joining the pieces of a write costs less than `writev`'s way through the file system's layers.
const JOIN_UP_TO: usize = 2048;

/// A stream that sends a small head and body in one plain `send`.
pub struct Tcp(pub TcpStream);

impl AsyncRead for Tcp {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(context, buffer)
    }
}

impl AsyncWrite for Tcp {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(context, data)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        pieces: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if let [only] = pieces {
            return self.poll_write(context, only);
        }
        if pieces.iter().map(|piece| piece.len()).sum::<usize>() > JOIN_UP_TO {
            return Pin::new(&mut self.0).poll_write_vectored(context, pieces);
        }
        let (mut joined, mut length) = ([0; JOIN_UP_TO], 0);
        for piece in pieces {
            joined[length..length + piece.len()].copy_from_slice(piece);
            length += piece.len();
        }
        self.poll_write(context, &joined[..length])
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(context)
    }
}
