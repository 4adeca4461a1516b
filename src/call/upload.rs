//! A request's body: read whole before anything is sent, or thrown away after a refusal.

use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Body, Frame, Incoming};
use tokio::time::timeout;

use super::caller::Turn;
use super::error::Error;
use super::proxy::{Proxy, Room};
use crate::config::RouteConfig;
use crate::payload::{Collector, Payload};

/// Up to this size, throwing a refused body away costs less than a new connection.
const SMALL: u64 = 256 << 10;
const DISCARD_WITHIN: Duration = Duration::from_secs(10);

pub struct Upload {
    body: Incoming,
    /// The caller waits for a `100 Continue`, which hyper sends when the body is first polled.
    held_back: bool,
    /// Reading began and did not end, so the connection is out of step.
    abandoned: bool,
}

impl Upload {
    pub fn new(body: Incoming, held_back: bool) -> Self {
        Self { body, held_back, abandoned: false }
    }

    pub fn is_chunked(&self) -> bool {
        self.body.size_hint().exact().is_none()
    }

    pub async fn read(&mut self, route: &RouteConfig, room: &mut Room, proxy: &Proxy) -> Result<Payload, Error> {
        let announced = usize::try_from(self.body.size_hint().lower()).unwrap_or(usize::MAX);
        if announced > route.max_request_body {
            return Err(Error::BODY_TOO_LARGE);
        }
        room.grow_to(announced, proxy)?;
        (self.held_back, self.abandoned) = (false, true);
        let mut collector = Collector::default();
        while !self.body.is_end_stream() {
            let frame = match self.arrived() {
                Poll::Ready(frame) => frame,
                Poll::Pending => {
                    Box::pin(timeout(route.timeout, self.body.frame())).await.map_err(|_| Error::UPLOAD_TIMED_OUT)?
                }
            };
            let Some(frame) = frame.transpose().map_err(|_| Error::BROKEN_UPLOAD)? else { break };
            let size = collector.len() + frame.data_ref().map_or(0, Bytes::len);
            if size > route.max_request_body {
                return Err(Error::BODY_TOO_LARGE);
            }
            // A body in chunks takes a quarter more than it needs, so that it isn't moved for each.
            if size > room.bytes {
                room.grow_to((size + size / 4).min(route.max_request_body), proxy)
                    .or_else(|_| room.grow_to(size, proxy))?;
            }
            collector.push(frame, room.bytes);
        }
        self.abandoned = false;
        Ok(collector.finish())
    }

    /// Gets rid of what is unread without delaying the refusal, or has the connection closed after it.
    pub fn discard(mut self, turn: &Turn) {
        if self.body.is_end_stream() {
            return;
        }
        if self.abandoned || self.held_back || self.body.size_hint().lower() > SMALL {
            return turn.close_with_input_unread();
        }
        match self.arrived() {
            Poll::Ready(None) => return,
            Poll::Ready(Some(Err(_))) => return turn.close_with_input_unread(),
            _ if self.body.is_end_stream() => return,
            _ => {}
        }
        let turn = turn.clone();
        tokio::spawn(async move {
            if timeout(DISCARD_WITHIN, self.discard_small()).await != Ok(true) {
                turn.close_with_input_unread();
            }
        });
    }

    async fn discard_small(&mut self) -> bool {
        let mut discarded = 0;
        while discarded <= SMALL {
            match self.body.frame().await {
                Some(Ok(frame)) => discarded += frame.data_ref().map_or(0, Bytes::len) as u64,
                Some(Err(_)) => break,
                None => return true,
            }
        }
        false
    }

    /// A small body comes with its head, and then needs neither a timer nor a task.
    fn arrived(&mut self) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        Pin::new(&mut self.body).poll_frame(&mut Context::from_waker(Waker::noop()))
    }
}
