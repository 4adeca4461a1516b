//! Everything that may be logged or counted about a call. The record has no field for a body, a path or a header: from a
//! request it keeps only ids, and the reference and tenant that the route names.

use std::sync::Arc;
use std::time::Duration;

use hyper::Method;
use hyper::header::HeaderValue;
use serde::Serialize;

use crate::clock::{self, Reading};
use crate::key::{KeyHash, TraceId};
use crate::policy::breaker::CallResult;
use crate::policy::code::{Code, Verdict};
use crate::policy::grpc;
use crate::policy::health::CallOutcome;

/// Lines with this target are logged at every log level.
pub const UNHEARD_TARGET: &str = "breakerd::unheard";
/// The access log shows this status, as nginx does, when the caller left before there was a response.
const NO_RESPONSE: u16 = 499;
const LONGEST_REQUEST_ID: usize = 64;

pub struct CallRecord {
    pub started: Reading,
    pub duration: Duration,
    pub method: &'static str,
    pub status: Option<u16>,
    pub grpc_status: Option<grpc::Status>,
    pub outcome: CallOutcome,
    pub attempts: u32,
    pub error: Option<Code>,
    /// This is the `Breakerd-Delivery` that the caller was given. It is `None` for a response that speaks for itself.
    pub verdict: Option<Verdict>,
    /// The call is a write that the journal lists as in doubt.
    pub is_in_doubt: bool,
    pub caller_left: bool,
    /// The circuit would have refused the call, but the route is in shadow mode.
    pub would_block: bool,
    /// The call would have waited on a silent gateway, but the route is in shadow mode.
    pub would_wait: bool,
    /// The call waited this long, unsent, while the gateway was silent.
    pub waited: Option<Duration>,
    /// This is the response's `Retry-After`.
    pub retry_after: Option<Duration>,
    pub trace_id: Option<TraceId>,
    pub upstream_request_id: Option<HeaderValue>,
    pub key: Option<KeyHash>,
    pub reference: Option<Arc<str>>,
    pub tenant: Option<Arc<str>>,
}

/// A line of the access log.
#[derive(Serialize)]
pub struct Line<'a> {
    time: String,
    route: Option<&'a str>,
    method: &'static str,
    status: u16,
    #[serde(skip_serializing_if = "Option::is_none")]
    grpc_status: Option<u8>,
    duration_ms: f64,
    outcome: CallOutcome,
    attempts: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<Code>,
    #[serde(skip_serializing_if = "Option::is_none")]
    delivery: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    caller_left: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    would_block: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    would_wait: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    waited_ms: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    trace_id: Option<TraceId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    upstream_request_id: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    key_hash: Option<KeyHash>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reference: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tenant: Option<&'a str>,
}

impl CallRecord {
    pub fn new(method: &Method, trace_id: Option<TraceId>) -> Self {
        let method = match *method {
            Method::GET => "GET",
            Method::HEAD => "HEAD",
            Method::OPTIONS => "OPTIONS",
            Method::POST => "POST",
            Method::PUT => "PUT",
            Method::PATCH => "PATCH",
            Method::DELETE => "DELETE",
            _ => "OTHER",
        };
        Self {
            started: clock::read(),
            duration: Duration::ZERO,
            method,
            status: None,
            grpc_status: None,
            outcome: CallOutcome::Ignored,
            attempts: 0,
            error: None,
            verdict: None,
            is_in_doubt: false,
            caller_left: false,
            would_block: false,
            would_wait: false,
            waited: None,
            retry_after: None,
            trace_id,
            upstream_request_id: None,
            key: None,
            reference: None,
            tenant: None,
        }
    }

    /// Returns what the breaker needs to know about how the call ended.
    pub fn result(&self) -> CallResult {
        CallResult {
            outcome: self.outcome,
            answered: self.status.is_some() && self.error.is_none(),
            could_not_connect: self.error == Some(Code::ConnectFailed),
            retry_after: self.retry_after,
        }
    }

    /// Returns the gateway's id for the request, if it is safe to keep. A gateway may build it from what the caller sent.
    pub fn request_id(&self) -> Option<&str> {
        let id =
            self.upstream_request_id.as_ref()?.to_str().ok().filter(|id| crate::http::sensitive::find(id).is_none())?;
        id.get(..LONGEST_REQUEST_ID).or(Some(id))
    }

    pub fn line<'a>(&'a self, route: Option<&'a str>) -> Line<'a> {
        Line {
            time: clock::rfc3339(clock::ago(self.duration)),
            route,
            method: self.method,
            status: self.status.unwrap_or(NO_RESPONSE),
            grpc_status: self.grpc_status.map(grpc::Status::code),
            duration_ms: millis(self.duration),
            outcome: self.outcome,
            attempts: self.attempts,
            error: self.error,
            delivery: self.verdict.map(Verdict::name),
            caller_left: self.caller_left.then_some(true),
            would_block: self.would_block.then_some(true),
            would_wait: self.would_wait.then_some(true),
            waited_ms: self.waited.map(millis),
            trace_id: self.trace_id,
            upstream_request_id: self.request_id(),
            key_hash: self.key,
            reference: self.reference.as_deref(),
            tenant: self.tenant.as_deref(),
        }
    }
}

impl Line<'_> {
    pub fn warn_unheard(&self) {
        tracing::warn!(
            target: UNHEARD_TARGET,
            time = self.time,
            route = self.route,
            method = self.method,
            status = self.status,
            grpc_status = self.grpc_status,
            duration_ms = self.duration_ms,
            outcome = self.outcome.name(),
            attempts = self.attempts,
            error = self.error.map(Code::name),
            delivery = self.delivery,
            caller_left = self.caller_left,
            trace_id = self.trace_id.map(tracing::field::display),
            upstream_request_id = self.upstream_request_id,
            key_hash = self.key_hash.map(tracing::field::display),
            reference = self.reference,
            tenant = self.tenant,
            "a write was sent, and its caller did not hear how it ended: reconcile it",
        );
    }
}

fn millis(duration: Duration) -> f64 {
    duration.as_micros() as f64 / 1000.0
}
