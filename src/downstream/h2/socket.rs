//! A caller's socket as h2 sees it. h2 neither limits its reads nor reports its writes, so this wrapper does both.

use std::io;
use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::downstream::socket::CallerSocket;

pub struct Http2Socket<'a> {
    pub socket: &'a mut CallerSocket,
    pub traffic: &'a SocketTraffic,
}

/// What the connection's task and its socket tell each other, since h2 owns the socket.
#[derive(Default)]
pub struct SocketTraffic {
    /// h2 may read this many more bytes. Nothing wakes the task when they run out, so it must check for itself.
    may_read: AtomicUsize,
    is_blocked: AtomicBool,
    has_written: AtomicBool,
    has_ended: AtomicBool,
}

impl SocketTraffic {
    pub fn allow_reading(&self, bytes: usize) {
        self.may_read.store(bytes, Relaxed);
    }

    pub fn may_read(&self) -> bool {
        self.may_read.load(Relaxed) > 0
    }

    /// Returns whether the latest write went through, and the connection is still open.
    pub fn has_written_all(&self) -> bool {
        !self.is_blocked.load(Relaxed) && !self.has_ended.load(Relaxed)
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended.load(Relaxed)
    }

    /// Returns whether writing is blocked, and nothing has been written since this was last called.
    pub fn take_is_stuck(&self) -> bool {
        !self.has_written.swap(false, Relaxed) && self.is_blocked.load(Relaxed)
    }
}

impl AsyncRead for Http2Socket<'_> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let may_read = self.traffic.may_read.load(Relaxed);
        if may_read == 0 {
            return Poll::Pending;
        }
        let read = ready!(self.socket.poll_read(may_read as u64, context, buffer));
        match read {
            Ok(length @ 1..) => self.traffic.allow_reading(may_read.saturating_sub(length)),
            Ok(0) | Err(_) => self.traffic.has_ended.store(true, Relaxed),
        }
        Poll::Ready(read.map(drop))
    }
}

impl AsyncWrite for Http2Socket<'_> {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.socket.tcp).poll_write(context, data);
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
        Pin::new(&mut self.socket.tcp).poll_shutdown(context)
    }
}
