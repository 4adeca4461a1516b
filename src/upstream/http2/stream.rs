//! One request and its answer on an HTTP/2 connection.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use h2::Reason;
use h2::client::ResponseFuture;
use hyper::body::{Body, Frame};
use hyper::header::{CONNECTION, HOST, TRANSFER_ENCODING};
use hyper::http::response::Parts;
use hyper::{Request, Uri, Version};
use parking_lot::Mutex;
use tokio::task::AbortHandle;

use super::connection::without_gateways_words;
use super::sending::Sending;
use super::{Flow, Lease, Progress};
use crate::clock;
use crate::config::Url;
use crate::http::http2::{Inflow, Outflow};
use crate::http::payload::Payload;
use crate::memory::AnswerGrant;
use crate::policy::Moment;
use crate::policy::memory::ORDINARY;
use crate::upstream::Broken;

/// A stream whose answer has not begun. Dropped, it is reset.
pub struct Stream {
    answer: ResponseFuture,
    sending: Sending,
    lease: Lease,
    sent: Moment,
    /// An interim answer shows that the gateway is at work on it, whatever it says later.
    has_begun: bool,
}

pub enum StreamError {
    /// The gateway has said that it did not process the stream, and never will (RFC 9113, 8.7).
    Unprocessed,
    MaybeProcessed(Broken),
}

/// The body of an answer, with what is left to send of its request.
pub struct Download {
    pub body: Inflow,
    /// For holding more of it back than an ordinary call may. Streaming, it takes only its window.
    pub memory: Option<AnswerGrant>,
    taken: usize,
    /// Ends it without waiting for the stream's own end, as an HTTP/1.1 caller won't.
    pub length: Option<usize>,
    upload: Option<Upload>,
    lease: Lease,
}

/// Has a task of its own, so that it goes on while the caller isn't reading.
struct Upload {
    task: AbortHandle,
    latest: Arc<Mutex<(Progress, Moment)>>,
}

impl Stream {
    /// With `None` nothing was sent, and `flow` is untouched.
    pub fn open(
        lease: Lease,
        url: &Url,
        request: Request<Payload>,
        flow: &mut Option<Box<Flow>>,
        now: Moment,
    ) -> Option<Self> {
        let (mut head, body) = request.into_parts();
        for name in [HOST, CONNECTION, TRANSFER_ENCODING] {
            head.headers.remove(name);
        }
        let mut target = head.uri.into_parts();
        target.scheme = url.origin.scheme().cloned();
        target.authority = Some(url.authority.clone());
        head.uri = Uri::from_parts(target).ok()?;
        head.version = Version::HTTP_2;
        let is_whole = body.is_end_stream() && flow.is_none();
        let opened = lease.open(Request::from_parts(head, ()), is_whole);
        let (answer, outflow) = opened.inspect_err(|_| lease.retire()).ok()?;
        Some(Self {
            answer,
            sending: Sending::start(Outflow::new(outflow, is_whole), body, flow.take()),
            lease,
            sent: now,
            has_begun: false,
        })
    }

    /// Sends what it can of the request, and says whether that was anything.
    pub fn advance(&mut self, context: &mut Context<'_>) -> bool {
        self.sending.advance(context)
    }

    pub fn progress(&self) -> Progress {
        self.sending.progress
    }

    pub fn poll_answer(&mut self, context: &mut Context<'_>) -> Poll<Result<(Parts, Inflow), StreamError>> {
        while let Poll::Ready(Some(Ok(_))) = self.answer.poll_informational(context) {
            self.has_begun = true;
        }
        let error = match ready!(Pin::new(&mut self.answer).poll(context)) {
            Ok(answer) => {
                self.lease.note_heard();
                return Poll::Ready(Ok(answer.map(Inflow::new).into_parts()));
            }
            Err(error) => error,
        };
        // h2 gives a GOAWAY only to the streams after the one that it names. One that reports an error comes from a
        // gateway in trouble, whose count is not trusted with a payment.
        let is_unprocessed = !self.has_begun
            && error.is_remote()
            && (error.is_reset() && error.reason() == Some(Reason::REFUSED_STREAM)
                || error.is_go_away() && error.reason() == Some(Reason::NO_ERROR));
        if is_unprocessed {
            self.lease.note_refusal();
            return Poll::Ready(Err(StreamError::Unprocessed));
        }
        Poll::Ready(Err(StreamError::MaybeProcessed(broken(error, &self.lease))))
    }

    /// For a stream that has timed out: the connection may be dead.
    pub fn retire_connection(&self) {
        self.lease.retire();
    }

    /// Gives back the flow.
    pub fn abandon(self) -> Option<Box<Flow>> {
        self.lease.note_given_up(self.sent);
        self.sending.flow
    }

    /// Gives back the flow too, if all of the request has been sent.
    pub fn download(self, body: Inflow) -> (Download, Option<Box<Flow>>) {
        let Self { mut sending, lease, .. } = self;
        if sending.progress == Progress::Ended {
            return (Download { body, memory: None, taken: 0, length: None, upload: None, lease }, sending.flow);
        }
        sending.keep_nothing();
        let latest = Arc::new(Mutex::new((sending.progress, clock::now())));
        let shown = latest.clone();
        let task = tokio::spawn(poll_fn(move |context| {
            let has_moved = sending.advance(context);
            let mut latest = shown.lock();
            *latest = (sending.progress, if has_moved { clock::now() } else { latest.1 });
            match sending.progress {
                Progress::Ended | Progress::CallerLeft => Poll::Ready(()),
                Progress::WaitsForCaller | Progress::WaitsForGateway => Poll::Pending,
            }
        }));
        (
            Download {
                body,
                memory: None,
                taken: 0,
                length: None,
                upload: Some(Upload { task: task.abort_handle(), latest }),
                lease,
            },
            None,
        )
    }
}

impl Download {
    pub fn may_be_held(&mut self) -> bool {
        if self.taken > ORDINARY && self.memory.is_none() {
            self.memory = AnswerGrant::try_take();
        }
        self.taken <= ORDINARY || self.memory.is_some()
    }

    pub fn is_end_stream(&self) -> bool {
        self.length == Some(self.taken) || self.body.is_end_stream()
    }

    pub fn poll_frame(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Broken>>> {
        let frame = ready!(self.body.poll_frame(context).map_err(|error| broken(error, &self.lease)));
        let data = frame.as_ref().and_then(|frame| frame.as_ref().ok()?.data_ref());
        self.taken = self.taken.saturating_add(data.map_or(0, Bytes::len));
        Poll::Ready(frame)
    }

    /// How the request is going, and when it last moved, if it outlasted the start of the answer.
    pub fn upload(&self) -> Option<(Progress, Moment)> {
        self.upload.as_ref().map(|upload| *upload.latest.lock())
    }

    pub fn note_heard(&self) {
        self.lease.note_heard();
    }

    pub fn retire_connection(&self) {
        self.lease.retire();
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        self.task.abort();
    }
}

fn broken(error: h2::Error, lease: &Lease) -> Broken {
    let is_counted = !error.is_reset() && lease.note_failure();
    Broken { is_counted, is_malformed: error.is_library(), cause: without_gateways_words(error).into() }
}
