//! A request's body: read whole before anything is sent, into memory that counts against `max_buffered`. Only gRPC's flows.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::HeaderMap;
use hyper::body::{Body, Frame, Incoming};
use hyper::header::CONTENT_LENGTH;

use super::error::Error;
use super::inbound::Inbound;
use super::proxy::Proxy;
use crate::clock;
use crate::config::RouteConfig;
use crate::http::http2::Inflow;
use crate::http::payload::{Collector, Payload};
use crate::memory::Reservation;
use crate::policy::limits::body_fits;
use crate::policy::memory::{Class, FLOW, ORDINARY};
use crate::quota::Quota;
use crate::upstream::http2::Flow;

/// Clients send a unary call in several frames, a moment apart. Whole, it needs one write and no further memory.
const ONE_MESSAGE: Duration = Duration::from_millis(5);

pub struct Upload {
    pub body: Inbound,
    /// Reading has begun.
    pub was_asked_for: bool,
    pub is_whole: bool,
}

impl Upload {
    pub fn http1(body: Incoming) -> Self {
        Self::new(Inbound::Http1(body))
    }

    pub fn http2(body: Inflow, headers: &HeaderMap) -> Self {
        let length = headers.get(CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse().ok());
        Self::new(Inbound::Http2(body, length))
    }

    fn new(body: Inbound) -> Self {
        Self { is_whole: body.is_end_stream(), body, was_asked_for: false }
    }

    pub(super) fn is_chunked(&self) -> bool {
        self.body.size_hint().exact().is_none()
    }

    /// If it `may_flow`, `into` gets only the start of a body that is large or slow, and the result is the rest.
    pub(super) async fn read(
        &mut self,
        into: &mut Payload,
        route: &RouteConfig,
        proxy: &Proxy,
        may_flow: bool,
    ) -> Result<Option<Box<Flow>>, Error> {
        if self.is_whole {
            return Ok(None);
        }
        let (announced, most) = match may_flow {
            true => (0, usize::MAX),
            false => (usize::try_from(self.body.size_hint().lower()).unwrap_or(usize::MAX), route.max_request_body),
        };
        if announced > most {
            return Err(Error::BODY_TOO_LARGE);
        }
        let mut reserved = BodyReservation { bytes: 0, quota: proxy.buffered.clone(), memory: Reservation::default() };
        reserved.grow_to(announced, proxy)?;
        self.was_asked_for = true;
        let (mut collector, mut flows_from, mut rest) = (Collector::default(), None, None);
        while !self.body.is_end_stream() {
            let frame = match self.arrived() {
                Poll::Ready(frame) => frame,
                Poll::Pending => {
                    let due = match may_flow {
                        true => *flows_from.get_or_insert_with(|| clock::now() + ONE_MESSAGE),
                        false => clock::now() + route.timeout,
                    };
                    let next = match may_flow && collector.len() > ORDINARY {
                        true => None,
                        false => Box::pin(clock::before(due, self.body.frame())).await,
                    };
                    match next {
                        Some(frame) => frame,
                        None if may_flow => {
                            rest = self.take_flow(proxy)?;
                            break;
                        }
                        None => return Err(Error::UPLOAD_TIMED_OUT),
                    }
                }
            };
            let Some(frame) = frame.transpose()? else { break };
            let size = collector.len() + frame.data_ref().map_or(0, Bytes::len);
            if size > most {
                return Err(Error::BODY_TOO_LARGE);
            }
            // A body in chunks takes a quarter more than it needs, so that it isn't moved for each.
            if size > reserved.bytes {
                reserved.grow_to((size + size / 4).min(most), proxy).or_else(|_| reserved.grow_to(size, proxy))?;
            }
            collector.push(frame, reserved.bytes);
        }
        self.is_whole = true;
        let Payload { data, trailers } = collector.finish();
        *into = Payload { data: Bytes::from_owner(Buffered { data, _reserved: reserved }), trailers };
        Ok(rest)
    }

    fn take_flow(&mut self, proxy: &Proxy) -> Result<Option<Box<Flow>>, Error> {
        let memory = proxy.take_memory(FLOW)?;
        let Inbound::Http2(rest, _) = std::mem::take(&mut self.body) else { return Ok(None) };
        Ok(Some(Box::new(Flow::new(rest, memory))))
    }

    /// A small body comes with its head, and then needs neither a timer nor a task.
    pub fn arrived(&mut self) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        Pin::new(&mut self.body).poll_frame(&mut Context::from_waker(Waker::noop()))
    }
}

/// A body counts for as long as it is in memory: until it has been written, and no other attempt can need it.
struct Buffered {
    data: Bytes,
    _reserved: BodyReservation,
}

impl AsRef<[u8]> for Buffered {
    fn as_ref(&self) -> &[u8] {
        &self.data
    }
}

struct BodyReservation {
    bytes: usize,
    quota: Arc<Quota>,
    memory: Reservation,
}

impl BodyReservation {
    fn grow_to(&mut self, bytes: usize, proxy: &Proxy) -> Result<(), Error> {
        let (held, more) = (self.bytes, bytes.saturating_sub(self.bytes));
        let fits_beside = |others| body_fits(bytes, others, self.quota.limit());
        if more > 0 && !self.quota.take_if(more, |used| fits_beside(used - held)) {
            proxy.release_bodies();
            // "Try later" would be untrue of a body that doesn't fit even alone.
            return Err(if fits_beside(0) { Error::TOO_MUCH_BUFFERED } else { Error::BODY_NEVER_FITS });
        }
        // A small one stays in its connection's buffer.
        let beyond = bytes.saturating_sub(held.max(ORDINARY));
        if beyond > 0 && !proxy.make_room(|| self.memory.try_grow(beyond, Class::Call)) {
            self.quota.release(more);
            return Err(Error::OUT_OF_MEMORY);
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
