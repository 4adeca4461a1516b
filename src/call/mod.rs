//! One call's story, from the caller's request to its response.

mod answer;
mod attempt;
mod caller;
mod error;
mod headers;
mod reply;
mod request;
mod upload;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use answer::Answer;
use arc_swap::ArcSwap;
use attempt::Attempt;
pub use caller::{Caller, Turn};
pub use error::Error;
use hyper::body::Incoming;
use hyper::header::{CONNECTION, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Request, Response};
pub use reply::Reply;
use tokio::sync::watch;
use upload::Upload;

use crate::clock;
use crate::policy::outcome::Outcome;
use crate::report::{Record, Tally};
use crate::route::{Permit, Route, Routing};

/// What all calls share.
pub struct Proxy {
    pub routing: ArcSwap<Routing>,
    /// Counts the calls that have no route.
    pub unrouted: Tally,
    pub connections: AtomicUsize,
    /// No connection is accepted any more, and each closes after its call.
    pub draining: watch::Sender<bool>,
}

impl Proxy {
    pub fn new(routing: Routing) -> Self {
        let (unrouted, connections, draining) = Default::default();
        Self { routing: ArcSwap::from_pointee(routing), unrouted, connections, draining }
    }
}

/// Counts itself when dropped, so that however a call ends, it counts once.
struct Call {
    turn: Turn,
    route: Option<Arc<Route>>,
    permit: Option<Permit>,
    record: Record,
    /// How long a failing answer asked to be left alone.
    retry_after: Option<Duration>,
}

pub async fn serve(turn: Turn, request: Request<Incoming>) -> Response<Reply> {
    let mut call = Call { turn, route: None, permit: None, record: Record::new(clock::now()), retry_after: None };
    let (head, body) = request.into_parts();
    let mut upload = Upload::new(body, request::expects_continue(&head.headers));
    let result = call.relay(head, &mut upload).await;
    if result.is_err() {
        upload.discard(&call.turn);
    }
    let is_last = call.turn.is_closing();
    let mut response = match result {
        Ok((answer, route)) => call.answer(answer, route),
        Err(error) => call.refuse(error),
    };
    if is_last {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

impl Call {
    async fn relay(&mut self, mut head: Parts, upload: &mut Upload) -> Result<(Answer, Arc<Route>), Error> {
        request::check_target(&head.method, &head.uri)?;
        self.route = self.turn.proxy.routing.load().table.find(&head.method, head.uri.path()).cloned();
        let route = self.route.clone().ok_or(Error::NO_ROUTE)?;
        route.circuit.arrive(self.record.started)?;

        request::rewrite(&mut head, &route)?;
        let was_chunked = upload.is_chunked();
        let request = request::frame(head, upload.read(&route.config).await?, was_chunked);

        let now = clock::now();
        self.permit = Some(route.circuit.admit(now)?);
        match self.attempt(&route, request, now + route.config.timeout).await {
            Attempt::Answered(answer) => Ok((answer, route)),
            Attempt::NotSent(error) | Attempt::MaybeSent(error) => Err(error),
            Attempt::Abandoned => Err(Error::BROKEN_UPLOAD),
        }
    }

    fn answer(mut self, answer: Answer, route: Arc<Route>) -> Response<Reply> {
        let Answer { head, facts, held, rest } = answer;
        let status = head.status.as_u16();
        self.record.status = Some(status);
        self.record.outcome = Outcome::of_answer(status, facts.replayed, &route.config.breaker.failure_statuses);
        self.retry_after = facts.retry_after;
        Response::from_parts(
            head,
            match rest {
                None => Reply::whole(held),
                Some(rest) => Reply::streaming(held, rest, self, route),
            },
        )
    }

    fn refuse(mut self, error: Error) -> Response<Reply> {
        // A caller that left before anything was tried hears no error, so none is counted.
        if error.outcome != Outcome::Ignored || !self.turn.has_left() {
            self.record.status = Some(error.kind.code.status());
            self.note(error);
        }
        error.response(self.route.as_ref().map_or("null", |route| &route.json_name)).map(Reply::whole)
    }

    fn note(&mut self, error: Error) {
        (self.record.outcome, self.record.error) = (error.outcome, Some(error.kind.code));
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let now = clock::now();
        let tally = self.route.as_ref().map_or(&self.turn.proxy.unrouted, |route| &route.circuit.tally);
        tally.count(&self.record, now.saturating_sub(self.record.started));
        if let Some(permit) = self.permit.take() {
            permit.settle(&self.record, self.retry_after, now);
        }
    }
}
