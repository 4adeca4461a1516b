//! A body that is whole in memory.

use std::convert::Infallible;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use hyper::HeaderMap;
use hyper::body::{Body, Frame, SizeHint};

#[derive(Clone, Debug, Default)]
pub struct Payload {
    pub data: Bytes,
    pub trailers: Option<Box<HeaderMap>>,
}

impl Payload {
    pub fn next_frame(&mut self) -> Option<Frame<Bytes>> {
        if self.data.is_empty() {
            self.trailers.take().map(|trailers| Frame::trailers(*trailers))
        } else {
            Some(Frame::data(std::mem::take(&mut self.data)))
        }
    }
}

impl Body for Payload {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        Poll::Ready(self.next_frame().map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.data.is_empty() && self.trailers.is_none()
    }

    /// The length is withheld if there are trailers, because they need chunks, which hyper uses only with no length.
    fn size_hint(&self) -> SizeHint {
        if self.trailers.is_some() { SizeHint::default() } else { SizeHint::with_exact(self.data.len() as u64) }
    }
}

/// Joins frames into a [`Payload`]. A body that comes in one piece, as most do, is never copied.
#[derive(Default)]
pub struct Collector {
    only: Bytes,
    joined: Vec<u8>,
    trailers: Option<Box<HeaderMap>>,
}

impl Collector {
    /// Adds a frame. If pieces have to be joined, it makes room for `capacity` bytes at once.
    pub fn push(&mut self, frame: Frame<Bytes>, capacity: usize) {
        match frame.into_data() {
            Ok(data) if self.len() == 0 => self.only = data,
            Ok(data) => {
                self.joined.reserve_exact(capacity.saturating_sub(self.joined.len()));
                self.joined.extend_from_slice(&std::mem::take(&mut self.only));
                self.joined.extend_from_slice(&data);
            }
            Err(frame) => self.trailers = frame.into_trailers().ok().map(Box::new),
        }
    }

    pub fn len(&self) -> usize {
        self.only.len() + self.joined.len()
    }

    pub fn finish(self) -> Payload {
        let data = if self.joined.is_empty() { self.only } else { self.joined.into() };
        Payload { data, trailers: self.trailers }
    }
}
