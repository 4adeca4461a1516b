//! Gathers what h2 writes. It flushes after every DATA frame, which would cost each call two system calls of its own.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// Once this much has gathered, which is one TLS record, it is written without waiting for more.
const ENOUGH: usize = 16 << 10;

/// A socket whose writes are gathered. h2 gets one handle. Whoever polls h2 keeps the other, and must call
/// [`Batched::poll_send`] after each poll.
pub struct Batched<T>(Arc<Mutex<Batch<T>>>);

struct Batch<T> {
    io: T,
    unsent: Vec<u8>,
}

impl<T: AsyncWrite + Unpin> Batched<T> {
    pub fn pair(io: T) -> (Self, Self) {
        let batch = Arc::new(Mutex::new(Batch { io, unsent: Vec::new() }));
        (Self(batch.clone()), Self(batch))
    }

    pub fn poll_send(&self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0.lock().poll_send(context)
    }
}

impl<T: AsyncWrite + Unpin> Batch<T> {
    fn poll_send(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.unsent.is_empty() {
            match ready!(Pin::new(&mut self.io).poll_write(context, &self.unsent))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => drop(self.unsent.drain(..written)),
            }
        }
        Pin::new(&mut self.io).poll_flush(context)
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for Batched<T> {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0.lock().io).poll_read(context, buffer)
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for Batched<T> {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(data)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        pieces: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let mut batch = self.0.lock();
        if batch.unsent.len() >= ENOUGH {
            ready!(batch.poll_send(context))?;
        }
        let before = batch.unsent.len();
        for piece in pieces {
            let room = 2 * ENOUGH - batch.unsent.len();
            batch.unsent.extend_from_slice(&piece[..piece.len().min(room)]);
        }
        Poll::Ready(Ok(batch.unsent.len() - before))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut batch = self.0.lock();
        ready!(batch.poll_send(context))?;
        Pin::new(&mut batch.io).poll_shutdown(context)
    }
}
