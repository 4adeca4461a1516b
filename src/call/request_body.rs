//! A request's body. It is read whole before anything is sent, so that a stalled upload never reaches the gateway.
//! Only a gRPC request may stream. What is read counts against `max_buffered` and `max_memory`.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming};

use super::error::{Error, ErrorKind};
use super::proxy::Proxy;
use super::request::{self, OutgoingRequest};
use super::state::Call;
use crate::clock;
use crate::http::http2::Inflow;
use crate::http::payload::{Collector, Payload};
use crate::memory::Reservation;
use crate::policy::limits::body_fits;
use crate::policy::memory::{ORDINARY, STREAMING_REQUEST};
use crate::quota::Quota;
use crate::route::Route;
use crate::upstream::http2::StreamingRequest;

/// A gRPC request is streamed only if it isn't whole after this long. Clients send a unary call in several frames, a
/// moment apart, and a whole request needs just one write and no more memory.
const ONE_MESSAGE: Duration = Duration::from_millis(5);

/// The body of a caller's request, over either HTTP version.
pub struct RequestBody {
    source: BodySource,
    /// breakerd has begun to read the body, so a caller that waited for `100 Continue` has been told to send it.
    pub was_polled: bool,
    is_read: bool,
}

enum BodySource {
    Http1(Incoming),
    /// The number is the request's `Content-Length`.
    Http2(Inflow, Option<u64>),
    /// The rest of the body is streaming to the gateway.
    Streaming,
}

impl RequestBody {
    pub fn http1(body: Incoming) -> Self {
        Self { source: BodySource::Http1(body), was_polled: false, is_read: false }
    }

    pub fn http2(body: Inflow, length: Option<u64>) -> Self {
        Self { source: BodySource::Http2(body, length), was_polled: false, is_read: false }
    }

    /// Returns whether the caller has nothing more to send.
    pub fn has_ended(&self) -> bool {
        match &self.source {
            BodySource::Http1(body) => self.is_read || body.is_end_stream(),
            BodySource::Http2(body, _) => body.is_end_stream(),
            BodySource::Streaming => true,
        }
    }

    /// Returns the length that the caller announced, or for HTTP/1.1 what is left of it.
    pub fn length(&self) -> Option<u64> {
        match &self.source {
            BodySource::Http1(body) => body.size_hint().exact(),
            BodySource::Http2(body, length) if !body.is_end_stream() => *length,
            _ => Some(0),
        }
    }

    pub fn poll_frame(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, ErrorKind>>> {
        match &mut self.source {
            BodySource::Http1(body) => Pin::new(body).poll_frame(context).map_err(|_| ErrorKind::BrokenUpload),
            BodySource::Http2(body, _) => body.poll_frame(context).map_err(|_| ErrorKind::BrokenUpload),
            BodySource::Streaming => Poll::Ready(None),
        }
    }

    /// Returns a frame that has already arrived. A small body comes with its head, and then needs no timer or wake-up.
    pub fn arrived(&mut self) -> Poll<Option<Result<Frame<Bytes>, ErrorKind>>> {
        self.poll_frame(&mut Context::from_waker(Waker::noop()))
    }

    /// Returns whether the request may go to the gateway before its body is whole.
    pub(super) fn may_stream(call: &Call, route: &Route) -> bool {
        call.grpc.is_some() && call.upstream_version(route).is_http2()
    }

    /// Reads the body into `request`, unless that has been done. Of a gRPC request that is large or slow, it reads only
    /// the start, and leaves the rest in `request.streaming`.
    pub(super) async fn read(
        &mut self,
        call: &mut Call,
        route: &Route,
        request: &mut OutgoingRequest,
    ) -> Result<(), Error> {
        let Some(message) = request.message.as_mut().filter(|_| !self.is_read) else { return Ok(()) };
        let may_stream = Self::may_stream(call, route);
        let came_without_length = self.length().is_none();
        if !self.has_ended() {
            let is_whole;
            (*message.body_mut(), is_whole) = self.collect(&call.caller.proxy, route, may_stream).await?;
            if !is_whole {
                call.caller.proxy.reserve(&mut call.memory.reservation, STREAMING_REQUEST)?;
                if let BodySource::Http2(rest, _) = std::mem::replace(&mut self.source, BodySource::Streaming) {
                    request.streaming = Some(Box::new(StreamingRequest::new(rest)));
                }
            }
        }
        self.is_read = true;
        if !may_stream {
            request::frame(message, came_without_length, call.is_http2_caller);
        }
        Ok(())
    }

    /// Returns what it has read, and whether that is the whole body.
    async fn collect(&mut self, proxy: &Proxy, route: &Route, may_stream: bool) -> Result<(Payload, bool), Error> {
        let most = if may_stream { usize::MAX } else { route.config.max_request_body };
        let announced =
            self.length().filter(|_| !may_stream).map_or(0, |length| length.try_into().unwrap_or(usize::MAX));
        if announced > most {
            return Err(ErrorKind::BodyTooLarge.into());
        }
        let mut reserved = BodyReservation { bytes: 0, quota: proxy.buffered.clone(), memory: Reservation::default() };
        reserved.grow_to(announced, proxy)?;
        self.was_polled = true;
        let mut collector = Collector::default();
        let mut streams_from = None;
        let is_whole = loop {
            if self.has_ended() {
                break true;
            }
            let frame = match self.arrived() {
                Poll::Ready(frame) => frame,
                Poll::Pending if may_stream && collector.len() > ORDINARY => break false,
                Poll::Pending => {
                    let now = clock::now();
                    let due = if may_stream {
                        *streams_from.get_or_insert(now + ONE_MESSAGE)
                    } else {
                        now + route.config.timeout
                    };
                    match Box::pin(clock::before(due, poll_fn(|context| self.poll_frame(context)))).await {
                        Some(frame) => frame,
                        None if may_stream => break false,
                        None => return Err(ErrorKind::UploadTimedOut.into()),
                    }
                }
            };
            let Some(frame) = frame.transpose()? else { break true };
            let size = collector.len() + frame.data_ref().map_or(0, Bytes::len);
            if size > most {
                return Err(ErrorKind::BodyTooLarge.into());
            }
            // A body of unknown length takes a quarter more than it needs, so that it isn't moved for each chunk.
            if size > reserved.bytes {
                reserved.grow_to((size + size / 4).min(most), proxy).or_else(|_| reserved.grow_to(size, proxy))?;
            }
            collector.push(frame, reserved.bytes);
        };
        let Payload { data, trailers } = collector.finish();
        Ok((Payload { data: Bytes::from_owner(ReservedBytes { data, _reserved: reserved }), trailers }, is_whole))
    }
}

/// A body with its reservation. Both go together, as soon as the body has been written and no retry can need it.
struct ReservedBytes {
    data: Bytes,
    _reserved: BodyReservation,
}

impl AsRef<[u8]> for ReservedBytes {
    fn as_ref(&self) -> &[u8] {
        &self.data
    }
}

/// One body's share of `max_buffered` and of `max_memory`.
struct BodyReservation {
    bytes: usize,
    quota: Arc<Quota>,
    memory: Reservation,
}

impl BodyReservation {
    fn grow_to(&mut self, bytes: usize, proxy: &Proxy) -> Result<(), Error> {
        let more = bytes.saturating_sub(self.bytes);
        let fits_beside = |others| body_fits(bytes, others, self.quota.limit());
        if more > 0 && !self.quota.take_if(more, |used| fits_beside(used - self.bytes)) {
            proxy.release_bodies();
            // "Try later" would be untrue of a body that doesn't fit even alone.
            return Err(if fits_beside(0) { ErrorKind::TooMuchBuffered } else { ErrorKind::BodyNeverFits }.into());
        }
        // An ordinary body stays in its connection's buffer, which is reserved already.
        let beyond = bytes.saturating_sub(self.bytes.max(ORDINARY));
        if beyond > 0 {
            proxy.reserve(&mut self.memory, beyond).inspect_err(|_| self.quota.release(more))?;
        }
        self.bytes += more;
        Ok(())
    }
}

impl Drop for BodyReservation {
    fn drop(&mut self) {
        self.quota.release(self.bytes);
    }
}
