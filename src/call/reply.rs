//! The body that goes to the caller.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use hyper::HeaderMap;
use hyper::body::{Body, Frame, SizeHint};

use super::answer::{self, Rest};
use super::error::Error;
use super::{Call, grpc, headers};
use crate::call::{Signal, Signals};
use crate::clock::{self, Timer};
use crate::http::payload::Payload;
use crate::policy::Moment;
use crate::policy::code::{Code, Verdict};
use crate::policy::health::CallOutcome;
use crate::route::Route;
use crate::upstream::Broken;

/// A gateway that hangs up after being kept waiting this long is not at fault.
const SLOW_READER: Duration = Duration::from_millis(250);

/// Whether breakerd is stopping.
const LOOK_EVERY: Duration = Duration::from_secs(1);

pub struct Reply {
    held: Payload,
    stream: Option<Box<Stream>>,
    signals: Option<Arc<Signals>>,
}

/// The rest of an answer, and the call that ends with it.
struct Stream {
    call: Call,
    route: Arc<Route>,
    rest: Rest,
    /// Runs only while waiting for the upstream: a slow reader is not the upstream's silence.
    silence: Timer,
    silence_ends: Moment,
    /// When the caller was last given something, unless it has asked for more since.
    handed_over: Option<Moment>,
    /// By its caller, or for memory.
    held_up: Duration,
    waits_for_memory: bool,
}

/// Ends the connection or the stream without ending the body.
#[derive(Debug)]
pub struct CutOff;

impl std::fmt::Display for CutOff {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("the upstream's answer was cut off")
    }
}

impl std::error::Error for CutOff {}

impl Reply {
    pub(super) fn whole(held: Payload) -> Self {
        Self { held, stream: None, signals: None }
    }

    pub(super) fn streaming(held: Payload, rest: Rest, mut call: Call, route: Arc<Route>) -> Self {
        let now = clock::now();
        let silence_ends = rest.last_heard + route.config.timeout;
        let silence = Timer::at(silence_ends.min(now + LOOK_EVERY));
        let handed_over = (!held.is_end_stream()).then_some(now);
        if let Some(permit) = &mut call.permit {
            route.answer_began(permit, call.record.result(), now);
            if rest.is_endless && handed_over.is_some() {
                route.answer_flows(permit, call.record.result(), now);
            }
        }
        let mut stream = Box::new(Stream {
            call,
            route,
            rest,
            silence,
            silence_ends,
            handed_over,
            held_up: Duration::ZERO,
            waits_for_memory: false,
        });
        if handed_over.is_none() {
            stream.note_silence(now);
        }
        Self { held, stream: Some(stream), signals: None }
    }

    /// For while the caller takes nothing.
    pub fn read_ahead(&mut self, context: &mut Context<'_>) {
        self.stream.iter_mut().for_each(|stream| stream.rest.source.read_ahead(context));
    }

    /// Has [`Signal::Replied`] raised when the body has been taken.
    pub fn signal_end(&mut self, signals: Option<Arc<Signals>>) {
        self.signals = signals;
    }
}

impl Stream {
    /// Nobody is listening, but the breaker must still learn whether the answer stalls or breaks. One that is
    /// still flowing after a while has shown enough.
    async fn run_on(mut self: Box<Self>) {
        let enough = clock::now() + answer::HOLD_TIME;
        loop {
            match poll_fn(|context| self.poll_frame(context)).await {
                Err(error) => return self.call.note(error),
                Ok(None) => return drop(self.rest.source.release()),
                Ok(Some(_)) if self.rest.source.is_end_stream() => return drop(self.rest.source.release()),
                Ok(Some(_)) if clock::now() >= enough => return,
                Ok(Some(_)) => {}
            }
        }
    }

    fn poll_frame(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<Frame<Bytes>>, Error>> {
        let (now, handed_over) = (clock::now(), self.handed_over.take());
        self.held_up += handed_over.map_or(Duration::ZERO, |then| now.saturating_sub(then));
        let Poll::Ready(frame) = self.rest.source.poll_frame(context) else {
            let was_waiting = std::mem::replace(&mut self.waits_for_memory, self.rest.source.is_waiting_for_memory());
            if handed_over.is_some() || was_waiting {
                self.silence_ends = now + self.route.config.timeout;
                self.note_silence(now);
            }
            self.call.caller.signals.watch(context);
            if self.call.caller.signals.has(Signal::CutOff) {
                return Poll::Ready(Err(Error::CUT_OFF));
            }
            if self.waits_for_memory {
                self.held_up = SLOW_READER;
                return Poll::Pending;
            }
            self.rest.source.give_back_memory(self.rest.is_endless);
            return self.poll_silence(context).map(Err);
        };
        self.handed_over = Some(now);
        self.rest.source.give_back_memory(false);
        let mut frame = frame.transpose().map_err(|cause| self.failure(&cause))?;
        if let Some(trailers) = frame.as_mut().and_then(Frame::trailers_mut) {
            headers::remove_where(trailers, answer::is_not_relayed);
        }
        self.rest.source.note_heard();
        if let Some(facts) = &mut self.rest.grpc {
            self.rest.is_endless |= frame.as_ref().is_some_and(Frame::is_data);
            if frame.as_ref().is_none_or(Frame::is_trailers) || self.rest.source.is_end_stream() {
                grpc::read_status(frame.as_ref().and_then(Frame::trailers_ref), facts, &self.route);
                let mut none = HeaderMap::new();
                let trailers = frame.as_mut().and_then(Frame::trailers_mut).unwrap_or(&mut none);
                self.call.note_grpc_end(facts, self.rest.is_endless, trailers, &self.route);
            }
        }
        if let Some(permit) = &mut self.call.permit {
            self.route.answer_flows(permit, self.call.record.result(), now);
        }
        Poll::Ready(Ok(frame))
    }

    fn poll_silence(&mut self, context: &mut Context<'_>) -> Poll<Error> {
        loop {
            let (now, upload) = (clock::now(), self.rest.source.upload());
            if self.rest.grpc.is_some() && self.call.look_at_stream(self.rest.is_endless, &self.route, now).is_break() {
                return Poll::Ready(Error::STOPPED);
            }
            // A stream is silent only if its request is too.
            let ends =
                upload.map_or(self.silence_ends, |(_, moved)| self.silence_ends.max(moved + self.route.config.timeout));
            ready!(self.silence.poll(context));
            if now >= ends {
                self.rest.source.retire_connection();
                return Poll::Ready(self.call.silence_error(upload.map(|(progress, _)| progress)));
            }
            self.silence.reset(self.call.caller.proxy.next_look(ends.min(now + LOOK_EVERY), now));
        }
    }

    /// An answer that hangs halfway gives up its place like any other hung call. Events may be far apart.
    fn note_silence(&mut self, now: Moment) {
        if let Some(permit) = self.call.permit.as_mut().filter(|_| !self.rest.is_endless) {
            self.route.answer_is_silent(permit, self.call.caller.signals.clone(), now);
        }
    }

    fn failure(&self, cause: &Broken) -> Error {
        match answer::failure(cause, &self.route) {
            error if error.code() == Code::ConnectionLost && self.held_up >= SLOW_READER => {
                Error { outcome: CallOutcome::Ignored, ..error }
            }
            error => error,
        }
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
        match ready!(stream.poll_frame(context)) {
            Ok(frame) => {
                let has_ended = frame.as_ref().is_none_or(Frame::is_trailers) || stream.rest.source.is_end_stream();
                if let Some(stream) = self.stream.take_if(|_| has_ended) {
                    stream.call.caller.signals.keep_answers_memory(stream.rest.source.release());
                }
                Poll::Ready(frame.map(Ok))
            }
            Err(error) => {
                stream.call.note(error);
                let trailers = stream.rest.grpc.map(|_| Frame::trailers(error.grpc_trailers()));
                self.stream = None;
                Poll::Ready(Some(trailers.ok_or(CutOff)))
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        self.held.is_end_stream() && self.stream.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        let Some(stream) = &self.stream else { return self.held.size_hint() };
        let rest = stream.rest.source.size_hint().exact();
        rest.map_or_else(SizeHint::default, |rest| {
            SizeHint::with_exact(rest.saturating_add(self.held.data.len() as u64))
        })
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        self.signals.as_ref().inspect(|signals| signals.raise(Signal::Replied));
        let Some(mut stream) = self.stream.take() else { return };
        if stream.call.caller.proxy.is_exiting() {
            stream.call.record.verdict = Some(Verdict::Unknown);
            return;
        }
        stream.call.caller.signals.raise(Signal::CallerLeft);
        match stream.rest.is_endless {
            true => {}
            false if stream.call.is_cancelled() => stream.call.record.outcome = CallOutcome::Ignored,
            false => super::detach(stream.run_on()),
        }
    }
}
