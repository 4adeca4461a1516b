//! Why a connection could not be opened, or broke while it was in use.

use std::error::Error;
use std::io;

use rustix::io::Errno;

use crate::http::causes;

/// The step at which connecting failed. In every case, no byte of a request has been written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConnectFailure {
    Dns,
    Tcp,
    Tunnel,
    Tls,
    /// The gateway did not begin with HTTP/2's settings.
    Http2,
    Timeout,
    /// Half of the call's time passed behind other handshakes. Those were succeeding, so the gateway is not at fault.
    Queue,
    /// This machine is out of descriptors, local ports, threads or memory, which is not the gateway's fault.
    Resources,
    /// Another connection would not fit within `max_memory`.
    Memory,
}

/// A failure to connect, with the underlying error for the log.
pub struct ConnectError {
    pub failure: ConnectFailure,
    pub cause: Box<dyn Error + Send + Sync>,
}

/// A request or its response was cut short after the request may have been sent.
pub struct Broken {
    pub by: BrokenBy,
    pub cause: Box<dyn Error + Send + Sync>,
}

/// What cut a request or a response short.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum BrokenBy {
    LostConnection,
    MalformedResponse,
    /// The response's head is larger than ordinary, and `max_memory` has no room for it.
    LackOfMemory,
    /// Another stream has already reported the end of this HTTP/2 connection, and one connection is one failure.
    ReportedFailure {
        is_malformed: bool,
    },
}

impl ConnectFailure {
    /// Attaches the underlying error. If that shows a shortage on this machine, the gateway is not blamed.
    pub(super) fn because(self, cause: impl Into<Box<dyn Error + Send + Sync>>) -> ConnectError {
        let cause = cause.into();
        let is_ours = io_errors(&*cause).any(is_shortage);
        ConnectError { failure: if is_ours { Self::Resources } else { self }, cause }
    }
}

impl From<hyper::Error> for Broken {
    fn from(cause: hyper::Error) -> Self {
        // hyper reports malformed chunks as invalid I/O. rustls reports its alerts that way too, and they aren't HTTP.
        let is_malformed = |error: &io::Error| {
            matches!(error.kind(), io::ErrorKind::InvalidInput | io::ErrorKind::InvalidData)
                && !error.get_ref().is_some_and(|inner| inner.is::<rustls::Error>())
        };
        let by = if io_errors(&cause).any(|error| error.kind() == io::ErrorKind::OutOfMemory) {
            BrokenBy::LackOfMemory
        } else if cause.is_parse() || io_errors(&cause).any(is_malformed) {
            BrokenBy::MalformedResponse
        } else {
            BrokenBy::LostConnection
        };
        Self { by, cause: cause.into() }
    }
}

/// Returns the I/O errors among an error and its causes.
pub fn io_errors<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a io::Error> {
    causes(error).filter_map(|error| error.downcast_ref())
}

/// Returns whether this machine has run out of descriptors or memory.
pub fn is_shortage(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE | Errno::NOBUFS | Errno::NOMEM))
}
