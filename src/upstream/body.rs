//! The body of a gateway's response, over either HTTP version.

use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};

use super::error::Broken;
use super::http2::Download;
use super::pool::Http1Lease;

/// A response body that is still arriving. Dropping it early closes its HTTP/1.1 connection or resets its stream.
pub enum UpstreamBody {
    Http1(Incoming, Http1Lease),
    Http2(Box<Download>),
}

impl UpstreamBody {
    pub fn poll_frame(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Broken>>> {
        match self {
            Self::Http1(body, lease) => lease.connection.poll_frame(body, context).map_err(Broken::from),
            Self::Http2(download) => download.poll_frame(context),
        }
    }

    pub fn is_end_stream(&self) -> bool {
        match self {
            Self::Http1(body, _) => body.is_end_stream(),
            Self::Http2(download) => download.is_end_stream(),
        }
    }

    pub fn size_hint(&self) -> SizeHint {
        match self {
            Self::Http1(body, _) => body.size_hint(),
            Self::Http2(_) => SizeHint::default(),
        }
    }

    /// Returns whether the body is being left unread because `max_memory` has no room for it.
    pub fn waits_for_memory(&self) -> bool {
        matches!(self, Self::Http1(_, lease) if lease.connection.waits_for_memory())
    }

    /// Returns the connection to its pool. Call this only after the body has been read to its end.
    pub fn release(self) {
        if let Self::Http1(_, lease) = self {
            lease.release();
        }
    }

    /// Notes that a large head has left an HTTP/1.1 connection's buffers large.
    pub fn note_large_head(&mut self) {
        if let Self::Http1(_, lease) = self {
            lease.connection.keep_large_buffers();
        }
    }

    /// Takes the gateway's `Keep-Alive` timeout. We drop the idle connection well before it, so that no request is
    /// written just as the gateway closes.
    pub fn honour_keep_alive(&mut self, timeout: Duration) {
        if let Self::Http1(_, Http1Lease { connection, .. }) = self {
            let safe = timeout.saturating_sub(Duration::from_secs(1)).max(timeout / 2);
            connection.age.idle_timeout = connection.age.idle_timeout.min(safe);
        }
    }

    /// Returns the HTTP/2 stream behind this body, or `None` over HTTP/1.1.
    pub fn http2(&mut self) -> Option<&mut Download> {
        if let Self::Http2(download) = self { Some(download) } else { None }
    }
}
