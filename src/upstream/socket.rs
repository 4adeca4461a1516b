//! A gateway's socket as hyper and h2 see it, with or without TLS.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};

use super::framing::Framing;
use crate::net::READ_AT_ONCE;

pub trait Transport: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Transport for T {}

pub struct UpstreamSocket {
    transport: Box<dyn Transport>,
    /// The system reports a reset only once. If a write met it, we keep it here, or the next read would see a clean end.
    reset: Option<io::Error>,
    /// This checks the heads of responses. It is `None` for HTTP/2.
    framing: Option<Framing>,
}

impl UpstreamSocket {
    pub fn http1(transport: Box<dyn Transport>) -> Self {
        Self { transport, reset: None, framing: Some(Framing::default()) }
    }

    pub fn http2(transport: Box<dyn Transport>) -> Self {
        Self { transport, reset: None, framing: None }
    }

    /// Turns a write that met a hang-up into a wait. The same hang-up wakes the read, which can tell us more, because a
    /// gateway has often said why first: with a 413, a GOAWAY or a TLS alert.
    fn defer_to_read<T>(&mut self, written: Poll<io::Result<T>>) -> Poll<io::Result<T>> {
        use io::ErrorKind::{BrokenPipe, ConnectionReset};
        match written {
            Poll::Ready(Err(error)) if matches!(error.kind(), BrokenPipe | ConnectionReset) => {
                self.reset.get_or_insert(error);
                Poll::Pending
            }
            other => other,
        }
    }
}

impl AsyncRead for UpstreamSocket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let filled = buffer.filled().len();
        let most = if self.framing.is_some() { READ_AT_ONCE } else { u64::MAX };
        ready!(Pin::new(&mut (&mut self.transport).take(most)).poll_read(context, buffer))?;
        if let Some(framing) = &mut self.framing {
            framing.check(&buffer.filled()[filled..])?;
        }
        Poll::Ready(self.reset.take_if(|_| buffer.filled().len() == filled).map_or(Ok(()), Err))
    }
}

impl AsyncWrite for UpstreamSocket {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(data)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if let Some(framing) = &mut self.framing {
            framing.expect_response();
        }
        let written = Pin::new(&mut *self.transport).poll_write_vectored(context, data);
        self.defer_to_read(written)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let flushed = Pin::new(&mut *self.transport).poll_flush(context);
        self.defer_to_read(flushed)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.transport).poll_shutdown(context)
    }
}
