//! One request and its response on an HTTP/2 connection.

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

use super::connection::{StreamLease, without_gateways_words};
use super::sending::{Sending, StreamingRequest, UploadProgress};
use crate::clock;
use crate::config::Url;
use crate::http::http2::{Inflow, Outflow};
use crate::http::payload::Payload;
use crate::policy::Moment;
use crate::policy::flow_control::FlowMeter;
use crate::upstream::error::{Broken, BrokenBy};

/// A stream whose response has not begun. Dropping it resets the stream.
pub struct RequestStream {
    response: ResponseFuture,
    sending: Sending,
    lease: StreamLease,
    sent: Moment,
    /// A 1xx response has come. The gateway is then at work on the request, even if it later refuses the stream.
    has_begun: bool,
}

pub enum StreamError {
    /// The gateway has said that it did not process the stream, and never will (RFC 9113, 8.7).
    Unprocessed,
    MaybeProcessed(Broken),
}

/// The body of an HTTP/2 response, together with whatever is left to send of the request's body.
pub struct Download {
    pub body: Inflow,
    taken: usize,
    /// This starts once the body has had to be waited for, which most small ones never are.
    meter: Option<FlowMeter>,
    /// If this is set, the body ends after this many bytes. An HTTP/1.1 caller won't wait for the stream's own end.
    pub length: Option<u64>,
    upload: Option<BackgroundUpload>,
    lease: StreamLease,
}

/// The rest of a request whose response has begun. A task of its own sends it, even while the caller isn't reading.
struct BackgroundUpload {
    task: AbortHandle,
    latest: Arc<Mutex<(UploadProgress, Moment)>>,
}

impl RequestStream {
    /// Starts to send the request. If it returns `None`, nothing was sent and `flow` is untouched.
    pub fn open(
        lease: StreamLease,
        url: &Url,
        request: Request<Payload>,
        streaming: &mut Option<Box<StreamingRequest>>,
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
        let is_whole = body.is_end_stream() && streaming.is_none();
        let opened = lease.open(Request::from_parts(head, ()), is_whole);
        let (response, outflow) = opened.inspect_err(|_| lease.retire()).ok()?;
        Some(Self {
            response,
            sending: Sending::start(Outflow::new(outflow, is_whole), body, streaming.take()),
            lease,
            sent: now,
            has_begun: false,
        })
    }

    /// Sends as much of the request as the gateway has room for, and returns whether anything was sent.
    pub fn advance(&mut self, context: &mut Context<'_>) -> bool {
        self.sending.advance(context)
    }

    pub fn progress(&self) -> UploadProgress {
        self.sending.progress
    }

    pub fn poll_response(&mut self, context: &mut Context<'_>) -> Poll<Result<(Parts, Inflow), StreamError>> {
        while let Poll::Ready(Some(Ok(_))) = self.response.poll_informational(context) {
            self.has_begun = true;
        }
        let error = match ready!(Pin::new(&mut self.response).poll(context)) {
            Ok(response) => {
                self.lease.note_heard();
                return Poll::Ready(Ok(response.map(Inflow::new).into_parts()));
            }
            Err(error) => error,
        };
        // h2 reports a GOAWAY only to the streams after the last one that it names. A GOAWAY with an error comes from a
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

    /// Keeps new streams off this connection, because a timeout suggests that it is dead.
    pub fn retire_connection(&self) {
        self.lease.retire();
    }

    /// Resets the stream, and returns the rest of a streaming request for a retry.
    pub fn abandon(self) -> Option<Box<StreamingRequest>> {
        self.lease.note_given_up(self.sent);
        self.sending.streaming
    }

    /// Turns the stream into its response body. A streaming request is returned too, if all of it has been sent.
    pub fn download(self, body: Inflow) -> (Download, Option<Box<StreamingRequest>>) {
        let Self { mut sending, lease, .. } = self;
        let mut download = Download { body, taken: 0, meter: None, length: None, upload: None, lease };
        if sending.progress == UploadProgress::Ended {
            return (download, sending.streaming);
        }
        sending.keep_nothing();
        let latest = Arc::new(Mutex::new((sending.progress, clock::now())));
        let shown = latest.clone();
        let task = tokio::spawn(poll_fn(move |context| {
            let has_moved = sending.advance(context);
            let mut latest = shown.lock();
            *latest = (sending.progress, if has_moved { clock::now() } else { latest.1 });
            match sending.progress {
                UploadProgress::Ended | UploadProgress::CallerLeft => Poll::Ready(()),
                UploadProgress::WaitsForCaller | UploadProgress::WaitsForGateway => Poll::Pending,
            }
        }));
        download.upload = Some(BackgroundUpload { task: task.abort_handle(), latest });
        (download, None)
    }
}

impl Download {
    pub fn is_end_stream(&self) -> bool {
        self.length == Some(self.taken as u64) || self.body.is_end_stream()
    }

    pub fn poll_frame(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Broken>>> {
        let Poll::Ready(frame) = self.body.poll_frame(context).map_err(|error| broken(error, &self.lease)) else {
            let now = clock::now();
            self.meter.get_or_insert(FlowMeter::new(now)).note_wait(now);
            return Poll::Pending;
        };
        let bytes = frame.as_ref().and_then(|frame| frame.as_ref().ok()?.data_ref()).map_or(0, Bytes::len);
        self.taken = self.taken.saturating_add(bytes);
        if let Some(meter) = self.meter.as_mut().filter(|_| !self.body.is_end_stream()) {
            let now = clock::now();
            meter.note_data(bytes, now);
            if meter.is_held_back(self.lease.window(), now) {
                self.lease.grow_windows();
                *meter = FlowMeter::new(now);
            }
        }
        Poll::Ready(frame)
    }

    /// Returns the request's progress and when it last moved, if it was still being sent when the response began.
    pub fn upload(&self) -> Option<(UploadProgress, Moment)> {
        self.upload.as_ref().map(|upload| *upload.latest.lock())
    }

    /// Notes that data has arrived, which shows that the connection is alive.
    pub fn note_heard(&self) {
        self.lease.note_heard();
    }

    pub fn retire_connection(&self) {
        self.lease.retire();
    }
}

impl Drop for BackgroundUpload {
    fn drop(&mut self) {
        self.task.abort();
    }
}

fn broken(error: h2::Error, lease: &StreamLease) -> Broken {
    let by = if !error.is_reset() && lease.note_failure() {
        BrokenBy::ReportedFailure { is_malformed: error.is_library() }
    } else if error.is_library() {
        BrokenBy::MalformedResponse
    } else {
        BrokenBy::LostConnection
    };
    Broken { by, cause: without_gateways_words(error).into() }
}
