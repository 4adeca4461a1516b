//! Sends a request's body: first the part that breakerd has read, and then whatever the caller goes on sending.

use std::task::{Context, Poll, ready};

use bytes::Bytes;
use h2::Reason;
use hyper::body::{Body, Frame};

use crate::http::http2::{Closed, Inflow, Outflow};
use crate::http::payload::Payload;

/// Up to this size a body goes in one write with its head.
const SMALL: usize = 16 << 10;
/// At most this many bytes of a streaming request are kept for a retry.
const MOST_KEPT: usize = 64 << 10;

/// The rest of a gRPC request that the caller is still sending when the request goes to the gateway.
pub struct StreamingRequest {
    inflow: Inflow,
    /// These are the data and trailers relayed so far, kept for a retry. It is `None` once they pass `MOST_KEPT`.
    kept: Option<(Vec<u8>, Option<Box<hyper::HeaderMap>>)>,
    has_ended: bool,
}

impl StreamingRequest {
    pub fn new(inflow: Inflow) -> Self {
        Self { inflow, kept: Some(Default::default()), has_ended: false }
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    /// Appends what was relayed so far to `start`, ready for a retry. Returns false if that was too much to keep.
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

/// How far the sending of a request's body has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UploadProgress {
    WaitsForGateway,
    WaitsForCaller,
    /// The whole body has been sent, or the gateway wants no more.
    Ended,
    CallerLeft,
}

pub struct Sending {
    outflow: Outflow,
    buffered: Payload,
    pub streaming: Option<Box<StreamingRequest>>,
    pub progress: UploadProgress,
}

impl Sending {
    pub fn start(outflow: Outflow, buffered: Payload, streaming: Option<Box<StreamingRequest>>) -> Self {
        let is_small = buffered.data.len() <= SMALL;
        let mut sending = Self { outflow, buffered, streaming, progress: UploadProgress::WaitsForGateway };
        // h2 gives a stream no room until its head has been written.
        if is_small && sending.push_buffered().and_then(|_| sending.outflow.drain_at_once()).is_err() {
            sending.progress = UploadProgress::Ended;
        }
        sending
    }

    /// Sends as much as the gateway has room for, and returns whether anything was sent.
    pub fn advance(&mut self, context: &mut Context<'_>) -> bool {
        if matches!(self.progress, UploadProgress::WaitsForGateway | UploadProgress::WaitsForCaller) {
            self.progress = self.send(context).unwrap_or(UploadProgress::Ended);
        }
        self.outflow.take_has_moved()
    }

    /// Stops keeping a copy of the body, because a call is never retried once its response has begun.
    pub fn keep_nothing(&mut self) {
        if let Some(streaming) = &mut self.streaming {
            streaming.kept = None;
        }
    }

    fn send(&mut self, context: &mut Context<'_>) -> Result<UploadProgress, Closed> {
        loop {
            if self.outflow.poll_drain(context)?.is_pending() {
                if let Some(streaming) = &mut self.streaming {
                    streaming.inflow.read_ahead(context);
                }
                return Ok(UploadProgress::WaitsForGateway);
            }
            if self.outflow.has_ended() {
                return Ok(UploadProgress::Ended);
            }
            if self.push_buffered()? {
                continue;
            }
            let streaming = self.streaming.as_mut().ok_or(Closed)?;
            match streaming.poll_frame(context) {
                Poll::Pending => return Ok(UploadProgress::WaitsForCaller),
                Poll::Ready(Ok(frame)) => self.outflow.push(frame, streaming.has_ended)?,
                // A request that was cut off must not look whole.
                Poll::Ready(Err(_)) => {
                    self.outflow.reset(Reason::CANCEL);
                    return Ok(UploadProgress::CallerLeft);
                }
            }
        }
    }

    fn push_buffered(&mut self) -> Result<bool, Closed> {
        let Some(frame) = self.buffered.next_frame() else { return Ok(false) };
        self.outflow.push(Some(frame), self.buffered.is_end_stream() && self.streaming.is_none()).map(|()| true)
    }
}
