//! Reading from and writing to one HTTP/2 stream with flow control. Callers' streams and gateways' streams both use this.

mod batched;

use std::task::{Context, Poll, ready};

pub use batched::Batched;
use bytes::Bytes;
use h2::{Reason, RecvStream, SendStream};
use hyper::body::Frame;

/// The connection's window is too large to fill, so that a stream which nobody reads can't hold up the others.
pub const CONNECTION_WINDOW: u32 = 1 << 30;
/// One stream may have this many bytes waiting for the socket.
pub const SEND_BUFFER: usize = 16 << 10;
/// h2 may spend this many bytes on keeping track of one connection's small frames.
pub const SMALL_FRAME_BUDGET: usize = 8 << 20;

/// The receiving half of a stream. It grants the peer more window only as frames are taken.
pub struct Inflow {
    stream: RecvStream,
    /// [`Self::read_ahead`] has taken this data from h2. It still counts against the window.
    ahead: Vec<u8>,
    /// This is the size of the latest frame. It stays in memory, and keeps its window, until the next is asked for.
    unreleased: usize,
}

impl Inflow {
    pub fn new(stream: RecvStream) -> Self {
        Self { stream, ahead: Vec::new(), unreleased: 0 }
    }

    pub fn is_end_stream(&self) -> bool {
        self.ahead.is_empty() && self.stream.is_end_stream()
    }

    pub fn poll_frame(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, h2::Error>>> {
        if self.unreleased > 0 {
            let _ = self.stream.flow_control().release_capacity(std::mem::take(&mut self.unreleased));
        }
        let data = if self.ahead.is_empty() {
            ready!(self.stream.poll_data(context)).transpose()?
        } else {
            Some(std::mem::take(&mut self.ahead).into())
        };
        let Some(data) = data else {
            return self.stream.poll_trailers(context).map(|last| Some(last.transpose()?.map(Frame::trailers)));
        };
        self.unreleased = data.len();
        Poll::Ready(Some(Ok(Frame::data(data))))
    }

    /// Joins the frames that have arrived while nothing can be passed on. h2 would need megabytes to keep a window's
    /// worth of tiny frames.
    pub fn read_ahead(&mut self, context: &mut Context<'_>) {
        // h2 repeats an end or an error whenever it is asked.
        while let Poll::Ready(Some(Ok(data))) = self.stream.poll_data(context) {
            self.ahead.extend_from_slice(&data);
        }
    }
}

/// The sending half of a stream. It sends only what the peer has room for, so that a slow reader slows the source.
pub struct Outflow {
    stream: SendStream<Bytes>,
    unsent: Bytes,
    is_last: bool,
    has_moved: bool,
}

/// The peer has reset the stream, or the connection has ended.
pub struct Closed;

impl From<h2::Error> for Closed {
    fn from(_: h2::Error) -> Self {
        Self
    }
}

impl Outflow {
    pub fn new(stream: SendStream<Bytes>, has_ended: bool) -> Self {
        Self { stream, unsent: Bytes::new(), is_last: has_ended, has_moved: false }
    }

    /// Queues the next frame, or ends the stream for `None`. Call it only once [`Self::poll_drain`] is ready.
    pub fn push(&mut self, frame: Option<Frame<Bytes>>, is_last: bool) -> Result<(), Closed> {
        self.has_moved = true;
        self.is_last = is_last || frame.as_ref().is_none_or(Frame::is_trailers);
        match frame.map(Frame::into_data) {
            Some(Ok(data)) if !data.is_empty() => self.unsent = data,
            Some(Err(trailers)) => self.stream.send_trailers(trailers.into_trailers().unwrap_or_default())?,
            _ if self.is_last => self.stream.send_data(Bytes::new(), true)?,
            _ => {}
        }
        Ok(())
    }

    /// Hands all the unsent data to h2 without waiting for room. h2 sends it as the window allows.
    pub fn drain_at_once(&mut self) -> Result<(), Closed> {
        if !self.unsent.is_empty() {
            self.stream.send_data(std::mem::take(&mut self.unsent), self.is_last)?;
        }
        Ok(())
    }

    pub fn poll_drain(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Closed>> {
        while !self.unsent.is_empty() {
            self.stream.reserve_capacity(self.unsent.len().min(SEND_BUFFER));
            let room = match self.stream.capacity() {
                0 => ready!(self.stream.poll_capacity(context)).ok_or(Closed)??,
                room => room,
            };
            let piece = self.unsent.split_to(room.min(self.unsent.len()));
            self.stream.send_data(piece, self.is_last && self.unsent.is_empty())?;
            self.has_moved = true;
        }
        Poll::Ready(Ok(()))
    }

    pub fn has_ended(&self) -> bool {
        self.is_last && self.unsent.is_empty()
    }

    /// Returns whether anything was sent since this was last called.
    pub fn take_has_moved(&mut self) -> bool {
        std::mem::take(&mut self.has_moved)
    }

    pub fn poll_reset(&mut self, context: &mut Context<'_>) -> Poll<Result<Reason, h2::Error>> {
        self.stream.poll_reset(context)
    }

    pub fn reset(&mut self, reason: Reason) {
        self.stream.send_reset(reason);
    }
}
