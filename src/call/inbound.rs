//! A request's body as it comes in, over either version.

use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};

use super::Error;
use crate::http::http2::Inflow;

#[derive(Default)]
pub enum Inbound {
    Http1(Incoming),
    /// With the length that was announced.
    Http2(Inflow, Option<u64>),
    /// It flows to the gateway.
    #[default]
    Taken,
}

impl Body for Inbound {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        match self.get_mut() {
            Self::Http1(body) => Pin::new(body).poll_frame(context).map_err(|_| Error::BROKEN_UPLOAD),
            Self::Http2(body, _) => body.poll_frame(context).map_err(|_| Error::BROKEN_UPLOAD),
            Self::Taken => Poll::Ready(None),
        }
    }

    fn is_end_stream(&self) -> bool {
        match self {
            Self::Http1(body) => body.is_end_stream(),
            Self::Http2(body, _) => body.is_end_stream(),
            Self::Taken => true,
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Http1(body) => body.size_hint(),
            _ if self.is_end_stream() => SizeHint::with_exact(0),
            Self::Http2(_, Some(length)) => SizeHint::with_exact(*length),
            _ => SizeHint::default(),
        }
    }
}
