//! Opens a `CONNECT` tunnel through an egress proxy.

use std::future::ready;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use hyper::Uri;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, ReadBuf};
use tokio::net::TcpStream;
use tokio::net::tcp::OwnedReadHalf;
use tower::{Service, service_fn};

use super::error::{ConnectError, ConnectFailure};
use crate::config::EgressProxy;

/// Asks the egress proxy at the other end of `stream` for a tunnel to `origin`.
pub async fn open(stream: TcpStream, proxy: &EgressProxy, origin: Uri) -> Result<TcpStream, ConnectError> {
    let (reader, writer) = stream.into_split();
    let mut connection = Some(TokioIo::new(tokio::io::join(ByteByByte(reader), writer)));
    // hyper-util's tunnel needs a connector, so it gets one that returns the connection which is open already.
    let connector =
        service_fn(move |_: Uri| ready(connection.take().ok_or(io::Error::from(io::ErrorKind::NotConnected))));
    let tunnel = Tunnel::new(proxy.url.origin.clone(), connector);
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
