//! The callers, which play the payment service.

use std::net::SocketAddr;

use bytes::Bytes;
use fastrand::Rng;
use http_body_util::{BodyExt, Full};
use hyper::Request;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;

use crate::Result;
use crate::traffic::Call;

/// An HTTP/1.1 caller reconnects after this many calls, on average.
const CALLS_A_CONNECTION: u32 = 300;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    Http1,
    Http2,
}

pub enum Caller {
    Http1(SocketAddr, http1::SendRequest<Full<Bytes>>),
    Http2(h2::client::SendRequest<Bytes>),
}

impl Caller {
    /// Connects `count` callers. HTTP/2 callers share one connection.
    pub async fn group(address: SocketAddr, version: Version, count: u64) -> Result<Vec<Self>> {
        if version == Version::Http2 {
            let handshake =
                h2::client::Builder::new().initial_connection_window_size(16 << 20).handshake(dial(address).await?);
            let (sender, connection) = handshake.await?;
            tokio::spawn(connection);
            return Ok((0..count).map(|_| Self::Http2(sender.clone())).collect());
        }
        let mut callers = Vec::new();
        for _ in 0..count {
            callers.push(Self::http1(address).await?);
        }
        Ok(callers)
    }

    async fn http1(address: SocketAddr) -> Result<Self> {
        let (sender, connection) = http1::handshake(TokioIo::new(dial(address).await?)).await?;
        tokio::spawn(connection);
        Ok(Self::Http1(address, sender))
    }

    /// Makes `count` random calls, and returns how many of them got their planned status.
    pub async fn make_calls(mut self, count: u64, mut dice: Rng) -> Result<u64> {
        let version = if matches!(self, Self::Http1(..)) { Version::Http1 } else { Version::Http2 };
        let mut as_planned = 0;
        for _ in 0..count {
            let Call { request, body, status } = Call::random(&mut dice, version)?;
            let result = self.call(request, body).await;
            as_planned += u64::from(result.as_ref().is_ok_and(|got| *got == status));
            if let Self::Http1(address, _) = self
                && (result.is_err() || dice.u32(..CALLS_A_CONNECTION) == 0)
            {
                self = Self::http1(address).await?;
            }
        }
        Ok(as_planned)
    }

    /// Makes a call and reads its whole response. Returns the status, or 0 for an error in gRPC's form.
    async fn call(&mut self, request: Request<()>, body: Bytes) -> Result<u16> {
        match self {
            Self::Http1(_, sender) => {
                sender.ready().await?;
                let (head, answer) = sender.send_request(request.map(|()| Full::new(body))).await?.into_parts();
                answer.collect().await?;
                Ok(head.status.as_u16())
            }
            Self::Http2(sender) => {
                let (response, mut upload) = sender.clone().ready().await?.send_request(request, body.is_empty())?;
                if !body.is_empty() {
                    upload.send_data(body, true)?;
                }
                let (head, answer) = response.await?.into_parts();
                discard(answer).await?;
                Ok(if head.headers.contains_key("grpc-status") { 0 } else { head.status.as_u16() })
            }
        }
    }
}

/// Reads a body to its end, and keeps none of it.
pub async fn discard(mut body: h2::RecvStream) -> Result<()> {
    while let Some(piece) = body.data().await {
        body.flow_control().release_capacity(piece?.len())?;
    }
    Ok(())
}

async fn dial(address: SocketAddr) -> Result<TcpStream> {
    let stream = TcpStream::connect(address).await?;
    stream.set_nodelay(true)?;
    Ok(stream)
}
