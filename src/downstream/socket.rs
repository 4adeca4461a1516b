//! A caller's socket, with the bytes that have been read from it and not yet parsed.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::{Buf, Bytes};
use tokio::io::{AsyncRead, AsyncReadExt, ReadBuf};

use crate::net::Tcp;

pub struct CallerSocket {
    pub tcp: Tcp,
    /// The next parser gets these bytes first. They are left over when a connection is parked or changes protocol.
    pub unread: Bytes,
}

impl CallerSocket {
    /// Reads up to `most` bytes, and returns how many it read.
    pub fn poll_read(
        &mut self,
        most: u64,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<usize>> {
        let filled = buffer.filled().len();
        if self.unread.is_empty() {
            let read = Pin::new(&mut (&mut self.tcp).take(most)).poll_read(context, buffer);
            return read.map_ok(|()| buffer.filled().len() - filled);
        }
        let length = self.unread.len().min(buffer.remaining());
        buffer.put_slice(&self.unread[..length]);
        self.unread.advance(length);
        Poll::Ready(Ok(length))
    }
}
