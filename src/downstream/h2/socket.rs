//! A caller's socket as h2 sees it, which h2 doesn't give back or report on.

use std::io;
use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};

use crate::net::Tcp;

pub struct Socket<'a> {
    pub stream: &'a mut Tcp,
    pub unread: Bytes,
    pub traffic: &'a Traffic,
}

#[derive(Default)]
pub struct Traffic {
    /// The bytes that may still be read. Their end wakes nobody.
    allowance: AtomicUsize,
    is_blocked: AtomicBool,
    has_written: AtomicBool,
    has_ended: AtomicBool,
}

impl Traffic {
    pub fn allow_reading(&self, bytes: usize) {
        self.allowance.store(bytes, Relaxed);
    }

    pub fn may_read(&self) -> bool {
        self.allowance.load(Relaxed) > 0
    }

    /// Whether the latest write went through.
    pub fn has_written_all(&self) -> bool {
        !self.is_blocked.load(Relaxed) && !self.has_ended.load(Relaxed)
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended.load(Relaxed)
    }

    /// Whether it is blocked, and has written nothing since this was last asked.
    pub fn take_is_stuck(&self) -> bool {
        !self.has_written.swap(false, Relaxed) && self.is_blocked.load(Relaxed)
    }
}

impl AsyncRead for Socket<'_> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if !self.unread.is_empty() {
            let length = self.unread.len().min(buffer.remaining());
            buffer.put_slice(&self.unread[..length]);
            self.unread.advance(length);
            return Poll::Ready(Ok(()));
        }
        let (traffic, filled) = (self.traffic, buffer.filled().len());
        if !traffic.may_read() {
            return Poll::Pending;
        }
        let mut allowed = (&mut *self.stream).take(traffic.allowance.load(Relaxed) as u64);
        let result = ready!(Pin::new(&mut allowed).poll_read(context, buffer));
        match buffer.filled().len() - filled {
            0 => traffic.has_ended.store(true, Relaxed),
            length => traffic.allow_reading(traffic.allowance.load(Relaxed).saturating_sub(length)),
        }
        Poll::Ready(result)
    }
}

impl AsyncWrite for Socket<'_> {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut *self.stream).poll_write(context, data);
        self.traffic.is_blocked.store(written.is_pending(), Relaxed);
        match written {
            Poll::Ready(Ok(_)) => self.traffic.has_written.store(true, Relaxed),
            Poll::Ready(Err(_)) => self.traffic.has_ended.store(true, Relaxed),
            Poll::Pending => {}
        }
        written
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.stream).poll_shutdown(context)
    }
}
