//! One call's story, from the caller's request to its response.

mod answer;
mod attempt;
mod caller;
mod error;
mod headers;
mod proxy;
mod reply;
mod request;
mod retry;
mod upload;

use std::sync::Arc;

use answer::Answer;
use attempt::Outgoing;
pub use caller::{Caller, Turn};
pub use error::Error;
use hyper::body::Incoming;
use hyper::header::{CONNECTION, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Request, Response};
pub use proxy::Proxy;
use proxy::Room;
pub use reply::Reply;
use request::Facts;
use upload::Upload;

use crate::clock;
use crate::policy::code::Delivery;
use crate::policy::outcome::Outcome;
use crate::report::Record;
use crate::route::{Permit, Route};

/// Reports itself when dropped, so that however a call ends, it counts once.
struct Call {
    caller: Turn,
    route: Option<Arc<Route>>,
    permit: Option<Permit>,
    record: Record,
    /// Held to the end: an upstream that answers early may leave the body unwritten while its answer streams.
    room: Room,
    /// Idempotency keys besides the record's.
    other_keys: Vec<HeaderValue>,
}

pub async fn serve(caller: Turn, request: Request<Incoming>) -> Response<Reply> {
    let (head, body) = request.into_parts();
    let route = find_route(&caller, &head);
    let mut facts = Facts::of(&head.headers, route.as_deref().ok());
    let mut upload = Upload::new(body, facts.expects_continue);
    let mut call = Call::new(caller, route.clone().ok(), &head, &mut facts);

    let result = match route {
        Ok(route) => call.relay(&route, head, &facts, &mut upload).await.map(|answer| (answer, route)),
        Err(error) => Err(error),
    };
    if result.is_err() {
        upload.discard(&call.caller);
    }
    let is_last = call.caller.is_closing();
    let mut response = match result {
        Ok((answer, route)) => call.answer(answer, route),
        Err(error) => call.refuse(error),
    };
    if is_last {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

/// Gives a task to what is left of a call whose caller has gone.
pub fn run_on(rest: impl Future<Output = ()> + Send + 'static) {
    if let Some(runtime) = tokio::runtime::Handle::try_current().ok().filter(|_| !std::thread::panicking()) {
        runtime.spawn(rest);
    }
}

fn find_route(caller: &Caller, head: &Parts) -> Result<Arc<Route>, Error> {
    request::check_target(&head.method, &head.uri)?;
    let routing = caller.proxy.routing.load();
    routing.tables[caller.address].find(&head.method, head.uri.path()).cloned().ok_or(Error::NO_ROUTE)
}

impl Call {
    fn new(caller: Turn, route: Option<Arc<Route>>, head: &Parts, facts: &mut Facts) -> Self {
        let mut record = Record::new(&head.method, clock::now());
        (record.key, record.traceparent) = (facts.key.take(), facts.traceparent.take());
        Self {
            caller,
            route,
            permit: None,
            room: Room::default(),
            record,
            other_keys: std::mem::take(&mut facts.other_keys),
        }
    }

    async fn relay(
        &mut self,
        route: &Route,
        mut head: Parts,
        facts: &Facts,
        upload: &mut Upload,
    ) -> Result<Answer, Error> {
        if !self.caller.take_seat() {
            return Err(Error::TOO_MANY_CONNECTIONS);
        }
        route.circuit.arrive(self.record.started)?;

        request::rewrite(&mut head, route, facts)?;
        let kind = request::kind(self.record.is_write(), &head.headers, route);
        let (proxy, was_chunked) = (&self.caller.proxy, upload.is_chunked());
        let request = request::frame(head, upload.read(&route.config, &mut self.room, proxy).await?, was_chunked);

        self.caller.step_aside().await;
        let now = clock::now();
        let deadline = proxy.deadline(route.config.timeout, now).ok_or(Error::STOPPING)?;
        self.permit = Some(route.circuit.admit(now)?);
        let result = self.attempts(route, &mut Outgoing { request: Some(request), kind, deadline }, now).await;
        self.caller.step_aside().await;
        result
    }

    fn answer(mut self, answer: Answer, route: Arc<Route>) -> Response<Reply> {
        let Answer { mut head, facts, held, rest } = answer;
        let status = head.status.as_u16();
        self.record.status = Some(status);
        self.record.outcome = Outcome::of_answer(status, facts.replayed, &route.config.breaker.failure_statuses);
        self.record.doubtful = facts.doubtful;
        self.record.retry_after = facts.retry_after;
        if facts.doubtful {
            head.headers.insert(error::DELIVERY, HeaderValue::from_static(Delivery::Unknown.name()));
        }
        let body = match rest {
            None => Reply::whole(held),
            Some(rest) => {
                self.permit.iter_mut().for_each(|permit| permit.hear(self.record.verdict(), clock::now()));
                Reply::streaming(held, rest, self, route)
            }
        };
        Response::from_parts(head, body)
    }

    fn refuse(mut self, mut error: Error) -> Response<Reply> {
        // True of this request, `not_sent` would still mislead about the payment that the key stands for.
        if error.kind.code.status() == 503 && self.caller.proxy.has_sent(self.keys(), self.record.started) {
            error.kind = Error::SENT_BEFORE.kind;
        }
        // A caller that left before anything was tried hears no error, so none is counted.
        if error.outcome != Outcome::Ignored || !self.caller.has_left() {
            self.record.status = Some(error.kind.code.status());
            self.note(error);
        }
        error.response(self.route.as_ref().map_or("null", |route| &route.json_name)).map(Reply::whole)
    }

    fn note(&mut self, error: Error) {
        (self.record.outcome, self.record.error) = (error.outcome, Some(error.kind.code));
    }

    fn keys(&self) -> impl Iterator<Item = &HeaderValue> {
        self.record.key.iter().chain(&self.other_keys)
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let (proxy, record, now) = (&self.caller.proxy, &mut self.record, clock::now());
        let duration = now.saturating_sub(record.started);
        self.room.give_back(proxy);
        record.caller_left = self.caller.has_left();
        if let Some(permit) = self.permit.take() {
            permit.settle(record, now);
        }
        self.route.as_ref().map_or(&proxy.unrouted, |route| &route.circuit.tally).count(record, duration);
        let (access_log, is_unheard) = (proxy.access_log.load(), record.is_unheard());
        if access_log.is_some() || is_unheard {
            let line = record.line(self.route.as_ref().map(|route| &*route.config.name), duration);
            access_log.as_ref().inspect(|log| log.write(&line));
            if is_unheard {
                line.warn_unheard();
            }
        }
    }
}
