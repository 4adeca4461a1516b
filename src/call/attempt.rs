//! The only place that writes to an upstream, and so the one that knows whether a request was sent.

use hyper::Request;

use super::answer::Answer;
use super::error::Error;
use super::{Call, answer};
use crate::clock;
use crate::payload::Payload;
use crate::policy::Moment;
use crate::policy::code::Code;
use crate::policy::retry::{self, Kind};
use crate::route::Route;
use crate::upstream::SendError;

/// A request that is ready to go.
pub struct Outgoing {
    /// Gone once it has been sent, unless it may be repeated.
    pub request: Option<Request<Payload>>,
    pub kind: Kind,
    pub deadline: Moment,
}

pub enum Attempt {
    NotSent(Error),
    MaybeSent(Error),
    Answered(Answer),
}

impl Call {
    pub(super) async fn attempt(&mut self, route: &Route, outgoing: &mut Outgoing, mut now: Moment) -> Attempt {
        let (upstream, worker, started) = (&route.upstream, self.caller.worker, now);
        loop {
            let pooled = upstream.pool.take(worker, now);
            let is_new = pooled.is_none();
            let mut link = match pooled {
                Some(link) => link,
                None => {
                    self.caller.proxy.make_room_to_connect();
                    // Boxed, so that the calls that find a connection don't carry a TLS handshake's state.
                    let connected = Box::pin(upstream.connect(outgoing.deadline)).await;
                    self.caller.step_aside().await;
                    now = clock::now();
                    match connected {
                        Ok(link) => link,
                        Err(failure) => return Attempt::NotSent(failure.into()),
                    }
                }
            };
            // Found now, a close is known to have come before the request, and its key stays unmarked.
            if is_new && !link.is_usable() {
                upstream.log_closed_at_once(&link);
                return Attempt::NotSent(Error::CLOSED_AT_ONCE);
            }
            let request = match self.clear_to_send(route, outgoing, now, now > started) {
                Ok(request) => request,
                Err(error) => {
                    upstream.pool.put(worker, link);
                    return Attempt::NotSent(error);
                }
            };
            // Before the first byte, so that there is no moment at which it is sent and not known to be.
            self.caller.proxy.remember(self.keys(), now);
            let sent_earlier = std::mem::replace(&mut self.record.maybe_sent, true);
            let failure = match link.send(request, outgoing.deadline).await {
                Ok(head) => match answer::hold(head, link, route, worker, &mut self.record).await {
                    Ok(answer) => return Attempt::Answered(answer),
                    Err(failure) => failure,
                },
                Err(SendError::NotSent(unsent)) => {
                    (outgoing.request, self.record.maybe_sent) = (Some(*unsent), sent_earlier);
                    if is_new {
                        return Attempt::NotSent(Error::CLOSED_AT_ONCE);
                    }
                    continue;
                }
                Err(SendError::MaybeSent(cause)) => answer::failure(&cause, route),
                Err(SendError::TimedOut) => Error::TIMED_OUT,
            };
            if failure.kind.code != Code::BadResponse {
                upstream.pool.drop_idle_since(started);
            }
            return Attempt::MaybeSent(failure);
        }
    }

    /// The last checks before the first byte. The circuit can have changed only if the attempt has `waited`.
    fn clear_to_send(
        &mut self,
        route: &Route,
        outgoing: &mut Outgoing,
        now: Moment,
        waited: bool,
    ) -> Result<Request<Payload>, Error> {
        if self.caller.has_left() {
            return Err(Error::CALLER_LEFT);
        }
        if now + retry::time_needed(outgoing.kind, self.record.maybe_sent, route.config.timeout) >= outgoing.deadline {
            return Err(Error::CONNECT_TIMED_OUT);
        }
        match &mut self.permit {
            Some(permit) if waited && self.record.attempts == 1 => permit.confirm(now)?,
            Some(permit) if waited && !permit.may_retry(now) => return Err(Error::CIRCUIT_OPEN),
            _ => {}
        }
        let may_be_needed = outgoing.kind.may_repeat() && self.record.attempts < route.config.retry.max_attempts;
        let request = if may_be_needed { outgoing.request.clone() } else { outgoing.request.take() };
        request.ok_or(Error::CONNECTION_LOST)
    }
}
