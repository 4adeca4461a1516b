//! The right to send one request, over either HTTP version.

use super::connect::Version;
use super::http2;
use super::pool::Http1Lease;
use crate::policy::pool::Idleness;

/// A lease is a whole HTTP/1.1 connection, or one stream on an HTTP/2 connection.
pub enum Lease {
    Http1(Http1Lease),
    Http2(http2::StreamLease),
}

/// Where a lease came from. The pool learns from this and from what became of the lease's request.
#[derive(Clone, Copy)]
pub struct LeaseOrigin {
    pub(super) version: Version,
    /// This is `None` if the connection was opened for this lease.
    pub(super) idle: Option<Idleness>,
}

impl Lease {
    pub fn origin(&self) -> LeaseOrigin {
        match self {
            Self::Http1(lease) => LeaseOrigin { version: Version::Http1, idle: lease.idle },
            Self::Http2(lease) => LeaseOrigin { version: Version::Http2, idle: lease.idle },
        }
    }

    /// Gives back a lease on which nothing was sent, so that its connection stays open.
    pub fn release_unused(self) {
        if let Self::Http1(lease) = self {
            lease.release();
        }
    }
}

impl LeaseOrigin {
    pub fn is_new_connection(self) -> bool {
        self.idle.is_none()
    }
}
