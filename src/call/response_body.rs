//! Phase 7: the body that goes to the caller. It carries the call, which finishes when the gateway's part is over.

use std::future::poll_fn;
use std::io;
use std::ops::ControlFlow;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use hyper::body::{Body, Frame, SizeHint};
use hyper::{HeaderMap, Response};

use super::error::{Error, ErrorKind};
use super::hold::{self, HeldResponse, RestOfBody};
use super::signals::Signal;
use super::state::{Call, UnconfirmedCall};
use super::{grpc, send};
use crate::clock::{self, Timer};
use crate::http::headers;
use crate::http::payload::Payload;
use crate::policy::Moment;
use crate::policy::code::Code;
use crate::policy::health::CallOutcome;
use crate::route::Route;
use crate::upstream::Broken;

/// If the caller has kept the gateway waiting for this long in all, a gateway that hangs up is not at fault.
const SLOW_READER: Duration = Duration::from_millis(250);
/// A silent stream checks this often whether breakerd is stopping.
const CHECK_EVERY: Duration = Duration::from_secs(1);

/// The body of the response to a caller.
///
/// The connection polls it to its end, takes the call with [`Self::take_call`], and confirms that call's receipt once
/// the last byte is written. If it drops either instead, the caller is taken not to have the response.
pub struct ResponseBody {
    held: Payload,
    /// This holds the call while the rest of the body is still coming from the gateway.
    stream: Option<Box<StreamingBody>>,
    /// This holds the call once it has finished.
    call: Option<Box<Call>>,
}

/// The rest of a response's body, which is relayed as it comes.
struct StreamingBody {
    call: Box<Call>,
    route: Arc<Route>,
    rest: RestOfBody,
    /// This timer runs only while we wait for the gateway, so that a slow caller isn't taken for a silent gateway.
    silence: Timer,
    silence_ends: Moment,
    /// The caller was last given data at this time. It is `None` once the caller has asked for more.
    handed_over: Option<Moment>,
    /// The caller has kept the gateway waiting for this long in all.
    held_up: Duration,
}

impl ResponseBody {
    /// Finishes the call, or leaves that to the end of the body if the response streams.
    pub(super) fn finish(mut call: Box<Call>, HeldResponse { head, held, rest, .. }: HeldResponse) -> Response<Self> {
        let body = if let Some(rest) = rest
            && let Some(route) = call.route.clone()
        {
            let stream = StreamingBody::new(call, route, *rest, !held.is_end_stream());
            Self { held, stream: Some(stream), call: None }
        } else {
            call.finish();
            Self { held, stream: None, call: Some(call) }
        };
        Response::from_parts(head, body)
    }

    /// Returns the finished call, if all of the body's data has been taken.
    pub fn take_call(&mut self) -> Option<UnconfirmedCall> {
        self.call.take_if(|_| self.held.data.is_empty()).map(UnconfirmedCall)
    }

    /// Returns whether no memory is reserved for buffering, so each frame must be written before the next is taken.
    pub fn must_be_paced(&self) -> bool {
        self.stream.as_ref().is_some_and(|stream| !stream.call.memory.fits_large_response)
    }

    /// Returns whether the request or the response has a head that enlarges the connection's buffers.
    pub fn has_large_head(&self) -> bool {
        let call = self.call.as_ref().or(self.stream.as_ref().map(|stream| &stream.call));
        call.is_some_and(|call| call.memory.has_large_head)
    }

    /// Collects the gateway's small frames while the caller takes nothing, because h2 keeps them at great cost.
    pub fn read_ahead(&mut self, context: &mut Context<'_>) {
        if let Some(download) = self.stream.as_mut().and_then(|stream| stream.rest.body.http2()) {
            download.body.read_ahead(context);
        }
    }
}

impl Body for ResponseBody {
    type Data = Bytes;
    /// An error makes the connection end the response in a way that can't be mistaken for a whole one.
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        if let Some(frame) = self.held.next_frame() {
            return Poll::Ready(Some(Ok(frame)));
        }
        let Some(stream) = &mut self.stream else { return Poll::Ready(None) };
        let polled = ready!(stream.poll_frame(context));
        let has_ended = polled.as_ref().map_or(true, |frame| stream.is_last(frame));
        let frame = match polled {
            Ok(frame) => frame.map(Ok),
            Err(error) if stream.rest.is_grpc => Some(Ok(Frame::trailers(error.grpc_trailers()))),
            Err(_) => Some(Err(io::Error::other("the upstream's response was cut off"))),
        };
        if let Some(stream) = self.stream.take_if(|_| has_ended) {
            self.call = Some(stream.finish());
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.held.is_end_stream() && self.stream.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        let Some(stream) = &self.stream else { return self.held.size_hint() };
        let Some(rest) = stream.rest.body.size_hint().exact() else { return SizeHint::default() };
        SizeHint::with_exact(rest.saturating_add(self.held.data.len() as u64))
    }
}

/// If the caller leaves in the middle of a body, the breaker must still learn whether the rest stalls or breaks.
impl Drop for ResponseBody {
    fn drop(&mut self) {
        let Some(mut stream) = self.stream.take_if(|stream| !stream.call.caller.proxy.is_exiting()) else { return };
        stream.call.caller.signals.raise(Signal::CallerLeft);
        if stream.rest.is_endless {
            // There is no end to wait for.
        } else if stream.call.is_cancelled() {
            stream.call.record.outcome = CallOutcome::Ignored;
        } else {
            detach(stream.read_unheard());
        }
    }
}

/// Runs what is left of a call on a task of its own, after its caller has gone.
pub fn detach(rest: impl Future<Output = ()> + Send + 'static) {
    if let Some(runtime) = tokio::runtime::Handle::try_current().ok().filter(|_| !std::thread::panicking()) {
        runtime.spawn(rest);
    }
}

impl StreamingBody {
    fn new(mut call: Box<Call>, route: Arc<Route>, rest: RestOfBody, has_held_data: bool) -> Box<Self> {
        let now = clock::now();
        if let Some(permit) = &mut call.permit {
            route.response_began(permit, call.record.result(), now);
            if rest.is_endless && has_held_data {
                route.response_flows(permit, call.record.result(), now);
            }
        }
        let silence_ends = rest.last_heard + route.config.timeout;
        let silence = Timer::at(silence_ends.min(now + CHECK_EVERY));
        let handed_over = has_held_data.then_some(now);
        let mut stream =
            Box::new(Self { call, route, rest, silence, silence_ends, handed_over, held_up: Duration::ZERO });
        if !has_held_data {
            stream.note_silence(now);
        }
        stream
    }

    /// Finishes the call once the body has ended or failed.
    fn finish(self) -> Box<Call> {
        let Self { mut call, rest, .. } = self;
        if call.record.error.is_none() {
            rest.body.release();
        }
        call.end_entry_if_decided();
        call.finish();
        call
    }

    /// Reads a body that nobody is listening to. One that is still flowing after a while has shown enough.
    async fn read_unheard(mut self: Box<Self>) {
        let enough = clock::now() + hold::HOLD_TIME;
        while clock::now() < enough {
            if poll_fn(|context| self.poll_frame(context)).await.map_or(true, |frame| self.is_last(&frame)) {
                return drop(self.finish());
            }
        }
    }

    fn is_last(&self, frame: &Option<Frame<Bytes>>) -> bool {
        frame.as_ref().is_none_or(Frame::is_trailers) || self.rest.body.is_end_stream()
    }

    fn poll_frame(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<Frame<Bytes>>, Error>> {
        let now = clock::now();
        let handed_over = self.handed_over.take();
        self.held_up += handed_over.map_or(Duration::ZERO, |then| now.saturating_sub(then));
        let error = match self.rest.body.poll_frame(context).map(Option::transpose) {
            Poll::Ready(Ok(mut frame)) => {
                self.note_frame(&mut frame, now);
                return Poll::Ready(Ok(frame));
            }
            Poll::Ready(Err(cause)) => self.broken_error(&cause),
            Poll::Pending => {
                if handed_over.is_some() {
                    self.silence_ends = now + self.route.config.timeout;
                    self.note_silence(now);
                }
                ready!(self.poll_silence(context))
            }
        };
        self.call.note_error(error);
        Poll::Ready(Err(error))
    }

    fn note_frame(&mut self, frame: &mut Option<Frame<Bytes>>, now: Moment) {
        self.handed_over = Some(now);
        if let Some(download) = self.rest.body.http2() {
            download.note_heard();
        }
        self.rest.is_endless |= self.rest.is_grpc && frame.as_ref().is_some_and(Frame::is_data);
        let is_last = self.is_last(frame);
        let mut trailers = frame.as_mut().and_then(Frame::trailers_mut);
        if let Some(trailers) = &mut trailers {
            headers::remove_where(trailers, hold::is_not_relayed);
        }
        if let Some(mut summary) = self.call.delivery.response().filter(|_| self.rest.is_grpc && is_last) {
            summary.has_grpc_message = self.rest.is_endless;
            grpc::read_status(trailers.as_deref(), &mut summary, &self.route);
            self.call.delivery.status_followed(summary);
            self.call.note_response(trailers.unwrap_or(&mut HeaderMap::new()));
        }
        if let Some(permit) = &mut self.call.permit {
            self.route.response_flows(permit, self.call.record.result(), now);
        }
    }

    /// Waits while the gateway sends nothing, and returns the error that ends the wait.
    fn poll_silence(&mut self, context: &mut Context<'_>) -> Poll<Error> {
        self.call.caller.signals.watch(context);
        if self.call.caller.signals.has(Signal::CutOff) {
            return Poll::Ready(ErrorKind::CutOff.into());
        }
        loop {
            let now = clock::now();
            if self.check_grpc_stream(now).is_break() {
                return Poll::Ready(ErrorKind::Stopped.into());
            }
            // A stream is silent only if its request is silent too.
            let upload = self.rest.body.http2().and_then(|download| download.upload());
            let request_silent_until = upload.map(|(_, moved)| moved + self.route.config.timeout);
            let ends = self.silence_ends.max(request_silent_until.unwrap_or_default());
            ready!(self.silence.poll(context));
            if now >= ends && self.rest.body.waits_for_memory() {
                return Poll::Ready(ErrorKind::ResponseOutOfMemory.into());
            } else if now >= ends {
                if let Some(download) = self.rest.body.http2() {
                    download.retire_connection();
                }
                return Poll::Ready(send::silence_error(&self.call, upload.map(|(progress, _)| progress)));
            }
            self.silence.reset(self.call.caller.proxy.next_check(ends.min(now + CHECK_EVERY), now));
        }
    }

    /// Breaks if a gRPC stream must end because breakerd is stopping. If it ended with the process instead, the caller
    /// would see an UNAVAILABLE with no `breakerd-delivery`.
    fn check_grpc_stream(&mut self, now: Moment) -> ControlFlow<()> {
        let Some(grpc) = self.call.grpc.as_mut().filter(|_| self.rest.is_grpc) else {
            return ControlFlow::Continue(());
        };
        let is_subscription = self.rest.is_endless && grpc.note_still_open(&self.route, now);
        let only_listens = is_subscription && !self.call.delivery.is_write();
        let proxy = &self.call.caller.proxy;
        if proxy.has_drain_ended(now) || proxy.is_draining() && only_listens {
            return ControlFlow::Break(());
        }
        ControlFlow::Continue(())
    }

    /// Lets the limiter treat a response that hangs halfway like any other hung call. Events may be far apart, though.
    fn note_silence(&mut self, now: Moment) {
        if let Some(permit) = self.call.permit.as_mut().filter(|_| !self.rest.is_endless) {
            self.route.response_is_silent(permit, self.call.caller.signals.clone(), now);
        }
    }

    fn broken_error(&self, cause: &Broken) -> Error {
        let mut error = send::broken_error(cause, &self.route);
        if error.code() == Code::ConnectionLost && self.held_up >= SLOW_READER {
            error.counts_as = CallOutcome::Ignored;
        }
        error
    }
}
