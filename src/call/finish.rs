//! How a call ends: what its caller is given, and the one place where it is counted and reported.

use std::sync::Arc;
use std::time::Duration;

use hyper::header::HeaderValue;
use hyper::{HeaderMap, Response};

use super::answer::Answer;
use super::{Call, Error, Reply, error};
use crate::call::Signal;
use crate::clock;
use crate::policy::code::{Code, Verdict};
use crate::policy::grpc::Status;
use crate::policy::health::{CallOutcome, UpstreamResponse as Facts};
use crate::route::Route;
use crate::telemetry::trace::Wait;

/// A gateway may fairly hang up on a peer that was frozen for this long.
const LONG_PAUSE: Duration = Duration::from_secs(1);

impl Call {
    pub(super) async fn note_answer(&mut self, Answer { head, facts, held, rest }: &mut Answer, route: &Route) {
        self.record.status = Some(head.status.as_u16());
        self.note_result(facts, &held.data, !held.data.is_empty(), &mut head.headers, route);
        if rest.is_none() {
            self.end_entry_everywhere().await;
        }
    }

    pub(super) fn respond(self, Answer { head, held, rest, .. }: Answer, route: &Arc<Route>) -> Response<Reply> {
        let body = match rest {
            None => Reply::whole(held),
            Some(rest) => Reply::streaming(held, rest, self, route.clone()),
        };
        Response::from_parts(head, body)
    }

    pub(super) async fn refuse(&mut self, mut error: Error) -> Response<Reply> {
        if error.code() == Code::Overloaded {
            self.caller.proxy.reclaim_places();
        }
        // Nobody hears it, and nothing went wrong.
        if error.is_cancellation() {
            return error.grpc_response().map(Reply::whole);
        }
        if !self.delivery.allows(error.code()) {
            error = Error::CONNECTION_LOST;
        }
        error.warn_if_overloaded(self.route.as_ref().map(|route| &*route.config.name));
        if self.delivery.maybe_sent() {
            self.note(error);
        }
        self.end_entry_everywhere().await;
        self.trace.wait(Wait::Journal);
        let error = self.with_what_is_known(error).await;
        // A caller that left before anything was tried hears no error, so none is counted.
        if error.outcome != CallOutcome::Ignored || self.delivery.maybe_sent() || !self.caller.has_left() {
            self.record.status = Some(error.code().status());
            self.note(error);
        }
        if self.grpc.is_some() {
            return error.grpc_response().map(Reply::whole);
        }
        error.response(self.route.as_ref().map_or("null", |route| &route.json_name)).map(Reply::whole)
    }

    /// For a gRPC answer that streamed. `facts` have its status.
    pub(super) fn note_grpc_end(
        &mut self,
        facts: &Facts,
        has_delivered: bool,
        trailers: &mut HeaderMap,
        route: &Route,
    ) {
        self.delivery.status_followed(*facts, &route.config.breaker.failure_statuses);
        self.note_result(facts, &[], has_delivered, trailers, route);
    }

    /// `fields` get the verdict, if there is one.
    fn note_result(&mut self, facts: &Facts, body: &[u8], has_body: bool, fields: &mut HeaderMap, route: &Route) {
        self.note_meaning(facts, body, has_body, route);
        let (outcome, verdict) = self.delivery.of_answer();
        self.record.grpc_status = facts.grpc_status;
        self.record.outcome = outcome;
        self.record.verdict = verdict;
        self.record.retry_after = facts.retry_after;
        if let Some(verdict) = verdict {
            fields.insert(error::DELIVERY, HeaderValue::from_static(verdict.name()));
        }
    }

    pub(super) fn note(&mut self, error: Error) {
        let may_be_ours =
            error.code() == Code::ConnectionLost && clock::read().paused_since(self.record.started) >= LONG_PAUSE;
        self.record.outcome = if may_be_ours { CallOutcome::Ignored } else { error.outcome };
        self.record.error = Some(error.code());
        self.record.grpc_status = self.grpc.map(|_| Status::of_error(error.code()));
        self.record.verdict = Some(error.code().verdict());
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.excuse_short_deadline();
        self.end_entry();
        let Self { caller, route, delivery, record, .. } = self;
        let (proxy, end) = (&caller.proxy, clock::read());
        record.duration = end.uptime.saturating_sub(record.started.uptime);
        record.attempts = delivery.attempts();
        record.caller_left = caller.has_left();
        if record.status.is_none() {
            record.verdict = Some(delivery.verdict());
        }
        let caller_cannot_know = record.caller_left || record.verdict == Some(Verdict::Unknown);
        record.is_unheard_write = delivery.is_write() && delivery.maybe_sent() && caller_cannot_know;

        if let Some((route, permit)) = route.as_ref().zip(self.permit.take()) {
            route.finish(permit, record, end.now);
        }
        route.as_ref().map_or(&proxy.unrouted, |route| &route.live.counters).count(record);
        let access_log = proxy.access_log.load();
        if access_log.is_some() || record.is_unheard_write {
            let line = record.line(route.as_ref().map(|route| &*route.config.name));
            access_log.as_ref().inspect(|log| log.write(&line));
            if record.is_unheard_write {
                line.warn_unheard();
            }
        }
        self.trace.finish(proxy.tracer.as_ref(), record);
        caller.signals.raise(Signal::Finished);
    }
}
