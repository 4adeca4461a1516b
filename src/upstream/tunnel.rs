//! Opens a `CONNECT` tunnel through an egress proxy.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use hyper::Uri;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, Join, ReadBuf};
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tower_service::Service;

use super::error::{ConnectError, ConnectFailure};
use crate::config::EgressProxy;

type Halves = TokioIo<Join<ByteByByte, OwnedWriteHalf>>;

/// Asks the egress proxy at the other end of `stream` for a tunnel to `origin`.
pub async fn open(stream: TcpStream, proxy: &EgressProxy, origin: Uri) -> Result<TcpStream, ConnectError> {
    let (reader, writer) = stream.into_split();
    let connected = OpenAlready(Some(TokioIo::new(tokio::io::join(ByteByByte(reader), writer))));
    let tunnel = Tunnel::new(proxy.url.origin.clone(), connected);
    let mut tunnel = proxy.authorization.iter().cloned().fold(tunnel, Tunnel::with_auth);
    let opened = tunnel.call(origin).await.map_err(|error| ConnectFailure::Tunnel.because(error))?;
    let (ByteByByte(reader), writer) = opened.into_inner().into_inner();
    reader.reunite(writer).map_err(|error| ConnectFailure::Tunnel.because(error))
}

/// This reader takes one byte at a time. hyper-util throws away whatever it reads past the proxy's response, and that
/// would lose the settings that an HTTP/2 gateway sends first.
struct ByteByByte(OwnedReadHalf);

impl AsyncRead for ByteByByte {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut (&mut self.0).take(1)).poll_read(context, buffer)
    }
}

/// hyper-util's tunnel needs a connector, so this one returns a connection that is open already.
struct OpenAlready(Option<Halves>);

impl Service<Uri> for OpenAlready {
    type Response = Halves;
    type Error = io::Error;
    type Future = std::future::Ready<io::Result<Halves>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Uri) -> Self::Future {
        std::future::ready(self.0.take().ok_or(io::ErrorKind::NotConnected.into()))
    }
}
