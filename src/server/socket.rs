//! A caller's socket as hyper sees it: on loan, so that it outlives hyper's buffers.

use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::task::{Context, Poll, Waker};

use bytes::Buf;
use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};

use crate::call::Caller;
use crate::net::Tcp;

/// How much of a further request is taken in while one is being served.
const READ_AHEAD: usize = 4096;

pub struct Socket<'a> {
    pub stream: &'a mut Tcp,
    /// Read from the stream and not yet by hyper.
    pub unread: Bytes,
    /// Zero while writes go through. A blocked write makes it one, and the connection's ticks count on from there.
    pub blocked_ticks: &'a AtomicU32,
    pub caller: &'a Caller,
}

impl Socket<'_> {
    /// hyper's own watch for a close is off: it costs a new buffer for each request, and it is blind while hyper holds
    /// any byte of a further request, be it a stray line break.
    fn has_closed(&mut self, context: &mut Context<'_>) -> bool {
        // Bytes left with the system would hide the close from the waker, and turn our own close into a reset.
        while self.stream.0.poll_read_ready(context).is_ready() {
            if self.unread.len() >= READ_AHEAD {
                let readiness =
                    pin!(self.stream.0.ready(Interest::READABLE)).poll(&mut Context::from_waker(Waker::noop()));
                return matches!(readiness, Poll::Ready(Ok(ready)) if ready.is_read_closed());
            }
            let mut late = [0; READ_AHEAD];
            match self.stream.0.try_read(&mut late) {
                Ok(length @ 1..) => self.unread = [&self.unread, &late[..length]].concat().into(),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Ok(0) | Err(_) => return true,
            }
        }
        false
    }
}

impl AsyncRead for Socket<'_> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.unread.is_empty() {
            return Pin::new(&mut *self.stream).poll_read(context, buffer);
        }
        let length = self.unread.len().min(buffer.remaining());
        buffer.put_slice(&self.unread[..length]);
        self.unread.advance(length);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket<'_> {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(data)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut *self.stream).poll_write_vectored(context, data);
        let ticks = if written.is_ready() { 0 } else { self.blocked_ticks.load(Relaxed).max(1) };
        self.blocked_ticks.store(ticks, Relaxed);
        written
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    /// hyper ends each of its rounds here.
    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.caller.is_being_served() && self.has_closed(context) {
            self.caller.leave();
        }
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.stream).poll_shutdown(context)
    }
}
