//! Writes a request over either version, and waits for the head of its answer.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

use hyper::Request;
use hyper::http::response::Parts;

use super::attempt::Outgoing;
use super::{Call, Error, answer};
use crate::call::Signal;
use crate::clock::{self, Timer};
use crate::http::http2::Inflow;
use crate::http::payload::Payload;
use crate::policy::Moment;
use crate::route::Route;
use crate::upstream::http2::{self, Flow, Progress, Stream, StreamError};
use crate::upstream::{Http1Lease, SendError, Source};

pub enum Unanswered {
    /// Nothing was written, and the request is whole again.
    HandedBack,
    /// The gateway has refused the stream, or said goodbye before it.
    Unprocessed,
    NotSent(Error),
    MaybeSent(Error),
}

pub type Sent = Result<(Parts, Source), Unanswered>;

impl Call {
    pub(super) async fn send_http1(
        &mut self,
        route: &Route,
        mut lease: Http1Lease,
        request: Request<Payload>,
        outgoing: &mut Outgoing,
    ) -> Sent {
        let sent = {
            let stop_timing = || self.permit.iter_mut().for_each(|permit| route.stop_timing(permit));
            let mut sending = pin!(lease.link.send(request, outgoing.deadline, stop_timing));
            let answered = poll_fn(|context| {
                outgoing.request.take_if(|_| self.caller.signals.has(Signal::ReleaseBody));
                sending.as_mut().poll(context)
            });
            answered.await
        };
        Err(match sent {
            Ok(answer) => {
                let (head, body) = answer.into_parts();
                return Ok((head, Source::Http1(body, lease)));
            }
            Err(SendError::HandedBack(unsent)) => {
                outgoing.request = Some(*unsent);
                Unanswered::HandedBack
            }
            Err(SendError::CertificateRefused(cause)) => {
                route.upstream.log_cause("cannot connect to the upstream", &cause);
                Unanswered::NotSent(Error::TLS_FAILED)
            }
            Err(SendError::MaybeSent(cause)) => Unanswered::MaybeSent(answer::failure(&cause.into(), route)),
            Err(SendError::TimedOut) => Unanswered::MaybeSent(Error::TIMED_OUT),
        })
    }

    /// `request` is a copy, since h2 hands nothing back.
    pub(super) async fn send_http2(
        &mut self,
        route: &Route,
        lease: http2::Lease,
        request: Request<Payload>,
        outgoing: &mut Outgoing,
        now: Moment,
    ) -> Sent {
        let (url, flows) = (&route.upstream.config.url, outgoing.flow.is_some());
        let mut stream = Stream::open(lease, url, request, &mut outgoing.flow, now).ok_or(Unanswered::Unprocessed)?;
        let answered = self.until_answered(route, &mut stream, outgoing, flows).await;
        let (sent, flow) = match answered {
            Ok((head, body)) => {
                let (download, flow) = stream.download(body);
                (Ok((head, Source::Http2(Box::new(download)))), flow)
            }
            Err(unanswered) => (Err(unanswered), stream.abandon()),
        };
        if !matches!(sent, Err(Unanswered::Unprocessed)) && !self.delivery.may_be_repeated(&route.config.retry) {
            outgoing.request = None;
        } else if flows {
            outgoing.rewind(flow);
        }
        sent
    }

    async fn until_answered(
        &mut self,
        route: &Route,
        stream: &mut Stream,
        outgoing: &mut Outgoing,
        flows: bool,
    ) -> Result<(Parts, Inflow), Unanswered> {
        let mut timer = Timer::at(outgoing.deadline);
        let (is_subscription, mut is_untimed) = (self.grpc.is_some_and(|grpc| grpc.is_subscription(route)), false);
        poll_fn(|context| {
            outgoing.request.take_if(|_| self.caller.signals.has(Signal::ReleaseBody));
            if stream.advance(context) && flows {
                outgoing.deadline = self.caller.proxy.end_of_silence(route.config.timeout, clock::now());
                timer.reset(outgoing.deadline);
            }
            if stream.progress() == Progress::CallerLeft || self.is_cancelled() {
                return Poll::Ready(Err(Unanswered::MaybeSent(Error::CANCELLED)));
            }
            if let Poll::Ready(answered) = stream.poll_answer(context) {
                return Poll::Ready(answered.map_err(|error| match error {
                    StreamError::Unprocessed => Unanswered::Unprocessed,
                    StreamError::MaybeProcessed(broken) => Unanswered::MaybeSent(answer::failure(&broken, route)),
                }));
            }
            // A gateway owes no answer to a request that has not ended, nor a first message to a subscription.
            let is_open = is_subscription || flows && stream.progress() != Progress::Ended;
            match self.permit.as_mut().filter(|_| std::mem::replace(&mut is_untimed, is_open) != is_open) {
                Some(permit) if is_open => route.stop_timing(permit),
                Some(permit) => route.request_ended(permit, self.caller.signals.clone(), clock::now()),
                None => {}
            }
            timer.poll(context).map(|()| {
                stream.retire_connection();
                Err(Unanswered::MaybeSent(if flows {
                    self.silence_error(Some(stream.progress()))
                } else {
                    Error::TIMED_OUT
                }))
            })
        })
        .await
    }

    /// Whose fault a stream's silence is.
    pub(super) fn silence_error(&self, request: Option<Progress>) -> Error {
        match request {
            _ if self.grpc.is_some() && self.caller.proxy.is_draining() => Error::STOPPED,
            Some(Progress::WaitsForCaller) => Error::BOTH_SILENT,
            _ => Error::TIMED_OUT,
        }
    }
}

impl Outgoing {
    /// Makes a request that has flowed ready for another attempt, or drops it if that can't be done.
    fn rewind(&mut self, mut flow: Option<Box<Flow>>) {
        let is_whole =
            |request: &mut Request<Payload>| flow.as_mut().is_some_and(|flow| flow.rewind(request.body_mut()));
        if !self.request.as_mut().is_some_and(is_whole) {
            self.request = None;
        }
        self.flow = flow.filter(|flow| !flow.has_ended());
    }
}
