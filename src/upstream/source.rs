//! The body of an answer, whichever version it comes over.

use std::error::Error;
use std::io;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};

use super::Http1Lease;
use super::http2::{Download, Progress};
use crate::http::causes;
use crate::memory::AnswerGrant;
use crate::policy::Moment;

/// Dropped before its end, it closes its HTTP/1.1 connection or resets its stream.
pub enum Source {
    Http1(Incoming, Http1Lease),
    Http2(Box<Download>),
}

/// Why an exchange broke off.
pub struct Broken {
    pub is_malformed: bool,
    /// Its connection has died under another call too, and one connection is one failure.
    pub is_counted: bool,
    pub cause: Box<dyn Error + Send + Sync>,
}

impl From<hyper::Error> for Broken {
    fn from(cause: hyper::Error) -> Self {
        // hyper reports malformed chunks as invalid I/O, and so does rustls its alerts.
        let malformed = |error: &io::Error| {
            matches!(error.kind(), io::ErrorKind::InvalidInput | io::ErrorKind::InvalidData)
                && !error.get_ref().is_some_and(|inner| inner.is::<rustls::Error>())
        };
        let is_malformed = cause.is_parse() || causes(&cause).filter_map(|error| error.downcast_ref()).any(malformed);
        Self { is_malformed, is_counted: false, cause: cause.into() }
    }
}

impl Source {
    pub fn poll_frame(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Broken>>> {
        match self {
            Self::Http1(body, lease) => lease.link.poll_frame(body, context).map_err(Broken::from),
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

    /// For a body that has been read to its end. Gives the memory of a large one, to be kept until the caller has it.
    pub fn release(self) -> Option<AnswerGrant> {
        match self {
            Self::Http1(_, mut lease) => {
                let grant = lease.link.end_answer();
                lease.release();
                grant
            }
            Self::Http2(mut download) => download.memory.take(),
        }
    }

    /// While it is, its silence is not the gateway's.
    pub fn is_waiting_for_memory(&self) -> bool {
        matches!(self, Self::Http1(_, lease) if lease.link.meter.is_waiting())
    }

    /// Whether there is memory to hold more of it back. Over HTTP/1.1, reading waits for that.
    pub fn may_be_held(&mut self) -> bool {
        if let Self::Http2(download) = self { download.may_be_held() } else { true }
    }

    /// For when the caller has taken all that has come. An endless stream would keep its memory for ever.
    pub fn give_back_memory(&mut self, is_endless: bool) {
        match self {
            Self::Http1(_, lease) if is_endless && !lease.link.meter.is_waiting() => drop(lease.link.end_answer()),
            Self::Http1(..) => {}
            Self::Http2(download) => download.memory = None,
        }
    }

    /// A large head leaves hyper's buffers large, so that connection is not kept.
    pub fn note_large_head(&mut self) {
        if let Self::Http1(_, lease) = self {
            lease.link.retires = Duration::ZERO;
        }
    }

    pub fn honour_keep_alive(&mut self, timeout: Duration) {
        if let Self::Http1(_, lease) = self {
            lease.link.honour_keep_alive(timeout);
        }
    }

    /// For while the caller takes nothing.
    pub fn read_ahead(&mut self, context: &mut Context<'_>) {
        if let Self::Http2(download) = self {
            download.body.read_ahead(context);
        }
    }

    pub fn upload(&self) -> Option<(Progress, Moment)> {
        if let Self::Http2(download) = self { download.upload() } else { None }
    }

    /// A long answer shows that its connection is alive.
    pub fn note_heard(&self) {
        if let Self::Http2(download) = self {
            download.note_heard();
        }
    }

    /// For an answer that has timed out.
    pub fn retire_connection(&self) {
        if let Self::Http2(download) = self {
            download.retire_connection();
        }
    }
}
