//! What a call's trace is told of its attempts.

use hyper::Request;

use super::answer::Answer;
use super::attempt::Outgoing;
use super::{Call, Error};
use crate::route::Route;
use crate::telemetry::trace::End;

impl Call {
    pub(super) fn trace_attempt(&mut self, outgoing: &mut Outgoing) {
        self.trace.begin_attempt(outgoing.request.as_mut().map(Request::headers_mut));
    }

    pub(super) fn trace_result(&mut self, result: &Result<Answer, Error>, route: &Route) {
        let streams = result.as_ref().is_ok_and(|answer| answer.rest.is_some());
        self.trace.end_attempt(streams, || match result {
            Ok(Answer { head, facts, .. }) => End {
                status: Some(head.status.as_u16()),
                grpc_status: facts.grpc_status,
                error: None,
                outcome: facts.outcome(&route.config.breaker.failure_statuses),
            },
            Err(error) => End {
                status: None,
                grpc_status: None,
                error: (!error.is_cancellation()).then(|| error.code()),
                outcome: error.outcome,
            },
        });
    }
}
