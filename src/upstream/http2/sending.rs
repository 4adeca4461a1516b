//! A request's body on its way out: what was in hand, and then what the caller goes on sending.

use std::task::{Context, Poll, ready};

use bytes::Bytes;
use h2::Reason;
use hyper::body::{Body, Frame};

use crate::http::http2::{Closed, Inflow, Outflow};
use crate::http::payload::Payload;
use crate::memory::Reservation;

/// Up to this size a body goes in one write with its head.
const SMALL: usize = 16 << 10;
/// The most of a flow that is kept for another attempt.
const MOST_KEPT: usize = 64 << 10;

/// The part of a request that had not come when it was sent.
pub struct Flow {
    inflow: Inflow,
    /// What has been taken from it since, unless that has become too much.
    kept: Option<(Vec<u8>, Option<Box<hyper::HeaderMap>>)>,
    has_ended: bool,
    _memory: Reservation,
}

impl Flow {
    pub fn new(inflow: Inflow, _memory: Reservation) -> Self {
        Self { inflow, kept: Some(Default::default()), has_ended: false, _memory }
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    /// Adds what was taken from it to the start of the body. False if that was not kept.
    pub fn rewind(&mut self, start: &mut Payload) -> bool {
        let Some((data, trailers)) = self.kept.as_mut().map(std::mem::take) else { return false };
        if !data.is_empty() {
            start.data = [&start.data[..], &data].concat().into();
        }
        start.trailers = trailers;
        true
    }

    fn poll_frame(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<Frame<Bytes>>, h2::Error>> {
        let frame = ready!(self.inflow.poll_frame(context)).transpose()?;
        self.has_ended = frame.as_ref().is_none_or(Frame::is_trailers) || self.inflow.is_end_stream();
        let data = frame.as_ref().and_then(Frame::data_ref).map_or(&[][..], |data| data);
        self.kept.take_if(|(kept, _)| kept.len() + data.len() > MOST_KEPT);
        if let Some((kept, trailers)) = &mut self.kept {
            kept.extend_from_slice(data);
            *trailers = frame.as_ref().and_then(Frame::trailers_ref).cloned().map(Box::new);
        }
        Poll::Ready(Ok(frame))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    WaitsForGateway,
    WaitsForCaller,
    /// All of it has been sent, or the gateway wants no more.
    Ended,
    CallerLeft,
}

pub struct Sending {
    outflow: Outflow,
    in_hand: Payload,
    pub flow: Option<Box<Flow>>,
    pub progress: Progress,
}

impl Sending {
    pub fn start(outflow: Outflow, in_hand: Payload, flow: Option<Box<Flow>>) -> Self {
        let is_small = in_hand.data.len() <= SMALL;
        let mut sending = Self { outflow, in_hand, flow, progress: Progress::WaitsForGateway };
        // h2 gives a stream no room until its head has been written.
        if is_small && sending.push_in_hand().and_then(|_| sending.outflow.drain_at_once()).is_err() {
            sending.progress = Progress::Ended;
        }
        sending
    }

    /// Sends what it can, and says whether that was anything.
    pub fn advance(&mut self, context: &mut Context<'_>) -> bool {
        if matches!(self.progress, Progress::WaitsForGateway | Progress::WaitsForCaller) {
            self.progress = self.send(context).unwrap_or(Progress::Ended);
        }
        self.outflow.take_has_moved()
    }

    /// Once an answer has begun, there will be no other attempt.
    pub fn keep_nothing(&mut self) {
        self.flow.iter_mut().for_each(|flow| flow.kept = None);
    }

    fn send(&mut self, context: &mut Context<'_>) -> Result<Progress, Closed> {
        loop {
            if self.outflow.poll_drain(context)?.is_pending() {
                self.flow.iter_mut().for_each(|flow| flow.inflow.read_ahead(context));
                return Ok(Progress::WaitsForGateway);
            }
            if self.outflow.has_ended() {
                return Ok(Progress::Ended);
            }
            if self.push_in_hand()? {
                continue;
            }
            let flow = self.flow.as_mut().ok_or(Closed)?;
            match flow.poll_frame(context) {
                Poll::Pending => return Ok(Progress::WaitsForCaller),
                Poll::Ready(Ok(frame)) => self.outflow.push(frame, flow.has_ended)?,
                // A request that was cut off must not look whole.
                Poll::Ready(Err(_)) => {
                    self.outflow.reset(Reason::CANCEL);
                    return Ok(Progress::CallerLeft);
                }
            }
        }
    }

    fn push_in_hand(&mut self) -> Result<bool, Closed> {
        let Some(frame) = self.in_hand.next_frame() else { return Ok(false) };
        self.outflow.push(Some(frame), self.in_hand.is_end_stream() && self.flow.is_none()).map(|()| true)
    }
}
