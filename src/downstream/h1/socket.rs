//! The socket that hyper is given. It only borrows the real one, so that the connection outlives hyper's buffers.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use hyper::StatusCode;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::discard::Leftover;
use super::session::Session;
use crate::memory::Reservation;
use crate::net::READ_AT_ONCE;
use crate::policy::memory::{LARGE_HEAD, ORDINARY, Priority};

pub struct SessionSocket<'a, 'b>(pub &'a Mutex<Session<'b>>);

impl AsyncRead for SessionSocket<'_, '_> {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let session = &mut *self.0.lock();
        let connection = &mut *session.connection;
        let is_head = !session.owes_response && !matches!(session.leftover, Leftover::Discarding(_));
        if is_head
            && session.head_bytes > ORDINARY
            && connection.large_head.is_none()
            && connection.socket.unread.is_empty()
        {
            connection.large_head = Reservation::try_new(LARGE_HEAD, Priority::ReadingHead);
            // With no memory for a large head, the session ends as a quiet one does, and the next session tries again.
            if connection.large_head.is_none() {
                return Poll::Pending;
            }
        }
        let length = ready!(connection.socket.poll_read(READ_AT_ONCE, context, buffer))?;
        session.head_bytes += if is_head { length } else { 0 };
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for SessionSocket<'_, '_> {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(data)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let mut session = self.0.lock();
        // hyper refuses what it can't parse with a bare status, which the caller would take for the gateway's.
        if !session.owes_response {
            let status = data.first().and_then(|head| head.get("HTTP/1.1 ".len()..)?.get(..3));
            session.unparsable = status.and_then(|status| StatusCode::from_bytes(status).ok());
            return Poll::Ready(Ok(data.iter().map(|piece| piece.len()).sum()));
        }
        let written = Pin::new(&mut session.connection.socket.tcp).poll_write_vectored(context, data);
        session.blocked_ticks = if written.is_ready() { 0 } else { session.blocked_ticks.max(1) };
        written
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    /// hyper calls this only once it has written all that it holds, so this is where a response counts as received.
    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut session = self.0.lock();
        if !session.owes_response {
            return Poll::Ready(Ok(()));
        }
        let mut unflushed = session.unflushed.lock();
        for call in unflushed.calls.drain(..) {
            call.confirm_receipt();
        }
        if std::mem::take(&mut unflushed.has_paced_frame) {
            context.waker().wake_by_ref();
        }
        drop(unflushed);
        session.owes_response = session.is_serving();
        if session.owes_response {
            session.watch_for_close(context);
        }
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut session = self.0.lock();
        // Our own error has yet to be written in place of hyper's.
        if session.unparsable.is_some() {
            return Poll::Ready(Ok(()));
        }
        Pin::new(&mut session.connection.socket.tcp).poll_shutdown(context)
    }
}
