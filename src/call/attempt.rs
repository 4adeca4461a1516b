//! One attempt: the only way to an upstream, and so the one place that tells `Delivery` what was sent.

use hyper::Request;

use super::Call;
use super::answer::Answer;
use super::error::Error;
use super::send::Unanswered;
use crate::call::Signal;
use crate::clock;
use crate::http::payload::Payload;
use crate::policy::Moment;
use crate::policy::code::Code;
use crate::policy::delivery::Ending;
use crate::policy::health::CallOutcome;
use crate::route::Route;
use crate::telemetry::trace::Wait;
use crate::upstream::http2::Flow;
use crate::upstream::{ConnectFailure, Lease};

/// A gateway that restarts refuses every stream that is on its way, which is more than the retry budget has room for.
const FREE_REFUSALS: u8 = 3;

/// A request that is ready to go.
pub struct Outgoing {
    /// Gone once it has been sent, unless it may be repeated.
    pub request: Option<Request<Payload>>,
    /// The rest of its body, if that is still coming.
    pub flow: Option<Box<Flow>>,
    pub deadline: Moment,
}

pub type Attempt = (Ending, Result<Answer, Error>);

fn not_sent(error: Error) -> Attempt {
    (if error.code() == Code::ConnectFailed { Ending::NoConnection } else { Ending::Refused }, Err(error))
}

fn maybe_sent(error: Error) -> Attempt {
    (if error.code() == Code::ConnectionLost { Ending::ConnectionLost } else { Ending::NoAnswer }, Err(error))
}

impl Call {
    pub(super) async fn attempt(
        &mut self,
        route: &Route,
        outgoing: &mut Outgoing,
        mut now: Moment,
        mut has_waited: bool,
    ) -> Attempt {
        let (upstream, started) = (&route.upstream, now);
        loop {
            let pooled = upstream.pooled(self.caller.worker, self.version(route));
            let is_new = pooled.is_none();
            let mut lease = match pooled {
                Some(lease) => lease,
                // Boxed, so that the calls that find a connection don't carry a TLS handshake's state.
                None => match Box::pin(self.connect(route, outgoing.deadline)).await {
                    Ok(lease) => lease,
                    Err(error) => return not_sent(error),
                },
            };
            if is_new {
                now = clock::now();
                has_waited = true;
            }
            let request = match self.clear_to_send(route, outgoing, &mut lease, now, has_waited) {
                Ok(request) => request,
                Err(error) => {
                    lease.release();
                    return not_sent(error);
                }
            };
            self.about_to_send();
            let sent = match lease {
                Lease::Http1(lease) => self.send_http1(route, lease, request, outgoing).await,
                // Boxed, so that HTTP/1.1's calls don't carry it.
                Lease::Http2(lease) => Box::pin(self.send_http2(route, lease, request, outgoing, now)).await,
            };
            let failure = match sent {
                Ok((head, source)) => match self.hold(head, source, route).await {
                    Ok(answer) => return (Ending::Answered(answer.facts), Ok(answer)),
                    Err(failure) => failure,
                },
                Err(Unanswered::HandedBack) => {
                    self.delivery.handed_back();
                    if is_new {
                        return not_sent(Error::CLOSED_AT_ONCE);
                    }
                    continue;
                }
                Err(Unanswered::Unprocessed) => {
                    self.delivery.handed_back();
                    if self.refusals == FREE_REFUSALS || outgoing.request.is_none() {
                        return not_sent(Error::STREAM_REFUSED);
                    }
                    self.refusals += 1;
                    now = clock::now();
                    has_waited = true;
                    continue;
                }
                Err(Unanswered::NotSent(error)) => return not_sent(error),
                Err(Unanswered::MaybeSent(error)) => error,
            };
            if failure.code() != Code::BadResponse && failure.outcome == CallOutcome::Failure {
                upstream.pool.drop_idle_since(started);
            }
            return maybe_sent(failure);
        }
    }

    async fn connect(&mut self, route: &Route, deadline: Moment) -> Result<Lease, Error> {
        let upstream = &route.upstream;
        self.trace.wait(Wait::Connect);
        self.caller.proxy.make_room_to_connect(self.version(route).connection_memory());
        let mut lease = loop {
            let began = clock::read();
            match upstream.connect(self.caller.worker, self.version(route), deadline).await {
                // It ran out of a time that breakerd spent frozen.
                Err(ConnectFailure::Timeout) if clock::read().paused_since(began).as_millis() > 100 => {}
                connected => break connected?,
            }
        };
        self.trace.end_wait();
        // Found now, a close is known to have come before the request.
        if let Lease::Http1(lease) = &mut lease
            && !lease.link.is_usable()
        {
            upstream.log_closed_at_once(lease);
            return Err(Error::CLOSED_AT_ONCE);
        }
        Ok(lease)
    }

    /// The last checks before the first byte. The circuit can have changed only if the attempt `has_waited`.
    fn clear_to_send(
        &mut self,
        route: &Route,
        outgoing: &mut Outgoing,
        lease: &mut Lease,
        now: Moment,
        has_waited: bool,
    ) -> Result<Request<Payload>, Error> {
        if self.caller.has_left() {
            return Err(Error::CALLER_LEFT);
        }
        if self.caller.signals.has(Signal::CutOff) {
            return Err(Error::TOO_MANY_CALLS);
        }
        if now + self.delivery.time_needed(route.config.timeout) >= outgoing.deadline {
            return Err(Error::CONNECT_TIMED_OUT);
        }
        if let Lease::Http2(lease) = lease
            && !self.caller.proxy.make_room(|| lease.take_memory())
        {
            return Err(Error::OUT_OF_MEMORY);
        }
        match &mut self.permit {
            Some(permit) if has_waited && self.delivery.attempts() == 1 => route.confirm(permit, now)?,
            Some(permit) if has_waited && !route.may_retry(permit, now) => return Err(Error::CIRCUIT_OPEN),
            _ => {}
        }
        let may_be_needed = matches!(lease, Lease::Http2(_)) || self.delivery.may_be_repeated(&route.config.retry);
        let request = if may_be_needed { outgoing.request.clone() } else { outgoing.request.take() };
        request.ok_or(Error::CONNECTION_LOST)
    }
}
