//! The body that goes to the caller.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use hyper::body::{Body, Frame, SizeHint};
use tokio::time::{Instant, Sleep, sleep_until};

use super::answer::{self, Rest};
use super::error::Error;
use super::{Call, headers};
use crate::payload::Payload;
use crate::route::Route;

pub struct Reply {
    held: Payload,
    stream: Option<Box<Stream>>,
}

/// The call ends, and is counted, when this is dropped.
struct Stream {
    call: Call,
    route: Arc<Route>,
    rest: Rest,
    /// Runs only while waiting for the upstream: a slow reader is not the upstream's silence.
    silence: Pin<Box<Sleep>>,
    waiting: bool,
    /// The end of the body, while the connection has a round in which to notice that its caller has left.
    last: Option<Option<Frame<Bytes>>>,
}

/// Makes hyper end the connection without ending the body.
#[derive(Debug)]
pub struct CutOff;

impl std::fmt::Display for CutOff {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("the upstream's answer was cut off")
    }
}

impl std::error::Error for CutOff {}

impl Reply {
    pub fn whole(held: Payload) -> Self {
        Self { held, stream: None }
    }

    pub(super) fn streaming(held: Payload, rest: Rest, call: Call, route: Arc<Route>) -> Self {
        let silence = Box::pin(sleep_until(rest.last_heard + route.config.timeout));
        let waiting = held.is_end_stream();
        Self { held, stream: Some(Box::new(Stream { call, route, rest, silence, waiting, last: None })) }
    }

    fn finish(&mut self) {
        if let Some(stream) = self.stream.take() {
            stream.finish();
        }
    }
}

impl Stream {
    fn finish(self) {
        self.route.upstream.pool.put(self.call.caller.worker, self.rest.link);
    }

    /// Nobody is listening, but the breaker must still learn whether the answer stalls or breaks. One that is
    /// still flowing after a while has shown enough.
    async fn run_on(mut self: Box<Self>) {
        let enough = Instant::now() + answer::HOLD_TIME;
        loop {
            match poll_fn(|context| self.poll_frame(context)).await {
                Err(error) => return self.call.note(error),
                Ok(None) => return self.finish(),
                Ok(Some(_)) if Instant::now() >= enough => return,
                Ok(Some(_)) => {}
            }
        }
    }

    fn poll_frame(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<Frame<Bytes>>, Error>> {
        let Poll::Ready(frame) = self.rest.link.poll_frame(&mut self.rest.body, context) else {
            if !std::mem::replace(&mut self.waiting, true) {
                self.silence.as_mut().reset(Instant::now() + self.route.config.timeout);
            }
            return self.silence.as_mut().poll(context).map(|()| Err(Error::TIMED_OUT));
        };
        self.waiting = false;
        let mut frame = frame.transpose().map_err(|cause| answer::failure(&cause, &self.route))?;
        if let Some(trailers) = frame.as_mut().and_then(Frame::trailers_mut) {
            headers::remove_where(trailers, answer::is_not_relayed);
        }
        Poll::Ready(Ok(frame))
    }
}

impl Body for Reply {
    type Data = Bytes;
    type Error = CutOff;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, CutOff>>> {
        if let Some(frame) = self.held.next_frame() {
            return Poll::Ready(Some(Ok(frame)));
        }
        let Some(stream) = &mut self.stream else { return Poll::Ready(None) };
        if let Some(last) = stream.last.take() {
            self.finish();
            return Poll::Ready(last.map(Ok));
        }
        match ready!(stream.poll_frame(context)) {
            Ok(frame) if frame.as_ref().is_none_or(Frame::is_trailers) || stream.rest.body.is_end_stream() => {
                stream.last = Some(frame);
                context.waker().wake_by_ref();
                Poll::Pending
            }
            Ok(frame) => Poll::Ready(frame.map(Ok)),
            Err(error) => {
                stream.call.note(error);
                self.stream = None;
                Poll::Ready(Some(Err(CutOff)))
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        self.held.is_end_stream() && self.stream.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        let Some(stream) = &self.stream else { return self.held.size_hint() };
        let rest = stream.rest.body.size_hint().exact();
        rest.map_or_else(SizeHint::default, |rest| {
            SizeHint::with_exact(rest.saturating_add(self.held.data.len() as u64))
        })
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        let Some(mut stream) = self.stream.take() else { return };
        stream.call.caller.leave();
        if stream.call.caller.proxy.is_exiting() {
            stream.call.record.doubtful = true;
        } else if !stream.rest.endless {
            super::run_on(stream.run_on());
        }
    }
}
