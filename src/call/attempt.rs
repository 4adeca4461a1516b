//! The only place that writes to an upstream, and so the one that knows whether a request was sent.

use hyper::Request;
use tokio::time::timeout_at;

use super::answer::Answer;
use super::error::Error;
use super::{Call, answer};
use crate::clock;
use crate::payload::Payload;
use crate::policy::Moment;
use crate::route::Route;
use crate::upstream::SendError;

pub enum Attempt {
    NotSent(Error),
    /// The caller is gone, and nothing was sent.
    Abandoned,
    MaybeSent(Error),
    Answered(Answer),
}

impl Call {
    pub(super) async fn attempt(&mut self, route: &Route, mut request: Request<Payload>, deadline: Moment) -> Attempt {
        let (upstream, worker) = (&route.upstream, self.turn.worker);
        self.record.attempts += 1;
        loop {
            let pooled = upstream.pool.take(worker);
            let is_new = pooled.is_none();
            let mut link = match pooled {
                Some(link) => link,
                // Boxed, so that the calls that find a connection don't carry a TLS handshake's state.
                None => match Box::pin(upstream.connect(deadline)).await {
                    Ok(link) => link,
                    Err(failure) => return Attempt::NotSent(failure.into()),
                },
            };
            if let Some(held_back) = self.reason_not_to_send(is_new, deadline) {
                upstream.pool.put(worker, link);
                return held_back;
            }
            let failure = match timeout_at(clock::instant(deadline), link.send(request)).await {
                Ok(Ok(head)) => match answer::hold(head, link, route, worker).await {
                    Ok(answer) => return Attempt::Answered(answer),
                    Err(failure) => failure,
                },
                Ok(Err(SendError::NotSent(_))) if is_new => return Attempt::NotSent(Error::TCP_FAILED),
                Ok(Err(SendError::NotSent(unsent))) => {
                    request = *unsent;
                    continue;
                }
                Ok(Err(SendError::MaybeSent(cause))) => answer::failure(&cause, route),
                Err(_) => Error::TIMED_OUT,
            };
            return Attempt::MaybeSent(failure);
        }
    }

    /// Nothing can have changed since the call was admitted unless it has `waited`.
    fn reason_not_to_send(&mut self, waited: bool, deadline: Moment) -> Option<Attempt> {
        if self.turn.has_left() {
            return Some(Attempt::Abandoned);
        }
        let now = waited.then(clock::now)?;
        if now >= deadline {
            return Some(Attempt::NotSent(Error::CONNECT_TIMED_OUT));
        }
        self.permit.as_mut()?.confirm(now).err().map(|blocked| Attempt::NotSent(blocked.into()))
    }
}
