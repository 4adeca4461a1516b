//! A caller's socket as hyper sees it: on loan, so that it outlives hyper's buffers, and watched for a close.

use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker, ready};

use bytes::Buf;
use hyper::StatusCode;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, Interest, ReadBuf};

use super::session::Session;
use crate::call::Signal;
use crate::memory::Reservation;
use crate::net::READ_AT_ONCE;
use crate::policy::memory::{Class, LARGE_HEAD, ORDINARY};

/// How much of a further request is taken in while one is being served.
const READ_AHEAD: usize = 4096;

pub struct Socket<'a, 'b>(pub &'a Mutex<Session<'b>>);

/// hyper's own watch for a close is off: it costs a new buffer for each request, and it is blind while hyper holds any
/// byte of a further request, be it a stray line break.
impl Session<'_> {
    /// Tells the call, if there is one and its caller is known to have closed. It takes no system call.
    pub fn notice_close(&self) -> bool {
        let Some(call) = self.active_call() else { return false };
        let stream = &self.connection.stream.0;
        // Far cheaper than asking what it is ready for.
        if stream.try_io(Interest::READABLE, || Ok(())).is_err() {
            return false;
        }
        let readiness = pin!(stream.ready(Interest::READABLE));
        let readiness = readiness.poll(&mut Context::from_waker(Waker::noop()));
        let has_closed = matches!(readiness, Poll::Ready(Ok(ready)) if ready.is_read_closed());
        if has_closed {
            call.raise(Signal::CallerLeft);
        }
        has_closed
    }

    fn poll_read(&mut self, context: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let (is_head, filled) = (self.is_between_calls(), buffer.filled().len());
        if is_head && self.head_bytes > ORDINARY && self.connection.large_head.is_none() {
            self.connection.large_head = Reservation::try_take(LARGE_HEAD, Class::Reading);
            // The session ends as a quiet one does, and the next asks again.
            if self.connection.large_head.is_none() {
                return Poll::Pending;
            }
        }
        ready!(Pin::new(&mut (&mut self.connection.stream).take(READ_AT_ONCE)).poll_read(context, buffer))?;
        self.head_bytes += if is_head { buffer.filled().len() - filled } else { 0 };
        Poll::Ready(Ok(()))
    }

    /// Has the task woken by a close. Bytes left with the system would hide it, and turn our own close into a reset.
    pub fn watch_for_close(&mut self, context: &mut Context<'_>) {
        while self.unread.len() < READ_AHEAD && self.connection.stream.0.poll_read_ready(context).is_ready() {
            let mut late = [0; READ_AHEAD];
            match self.connection.stream.0.try_read(&mut late) {
                Ok(length @ 1..) => self.unread = [&self.unread, &late[..length]].concat().into(),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Ok(0) | Err(_) => {
                    return self.active_call().into_iter().for_each(|call| call.raise(Signal::CallerLeft));
                }
            }
        }
    }
}

impl AsyncRead for Socket<'_, '_> {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let mut session = self.0.lock();
        if session.unread.is_empty() {
            return session.poll_read(context, buffer);
        }
        let length = session.unread.len().min(buffer.remaining());
        buffer.put_slice(&session.unread[..length]);
        session.unread.advance(length);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket<'_, '_> {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(data)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let mut session = self.0.lock();
        // hyper refuses what it can't parse with a bare status, which would pass for the gateway's.
        if !session.owes_response {
            let status = data.first().and_then(|head| head.get("HTTP/1.1 ".len()..)?.get(..3));
            session.unparsable = status.and_then(|status| StatusCode::from_bytes(status).ok());
            return Poll::Ready(Ok(data.iter().map(|piece| piece.len()).sum()));
        }
        let written = Pin::new(&mut session.connection.stream).poll_write_vectored(context, data);
        session.blocked_ticks = if written.is_ready() { 0 } else { session.blocked_ticks.max(1) };
        written
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    /// hyper ends each of its rounds here, once it has written all that it holds.
    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut session = self.0.lock();
        if session.active_call().is_some() {
            session.watch_for_close(context);
        } else if session.owes_response && session.call.as_ref().is_some_and(|call| call.has(Signal::Replied)) {
            session.owes_response = false;
            session.call.as_ref().inspect(|call| call.confirm_receipt());
        }
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut session = self.0.lock();
        match session.unparsable {
            Some(_) => Poll::Ready(Ok(())),
            None => Pin::new(&mut session.connection.stream).poll_shutdown(context),
        }
    }
}
