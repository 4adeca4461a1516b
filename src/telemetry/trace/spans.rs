//! From a finished call to its spans, by OpenTelemetry's conventions for HTTP and gRPC.
//!
//! Those ask for `url.path`, `url.full` and `rpc.method`, which would hold the request's path. Only the route's is told.

use std::iter::once;
use std::time::Duration;

use hyper::Version;

use super::context::new_span_id;
use super::otlp::{Event, KeyValue, Span, Status, Value};
use super::recording::{End, Finished, Wait, Waited};
use super::target::Target;
use crate::policy::code::Code;
use crate::policy::grpc;
use crate::policy::health::CallOutcome;

/// What the conventions put for a method that can't be named.
const OTHER: &str = "_OTHER";

pub fn of(call: Finished) -> Vec<Span> {
    let id = new_span_id();
    let attempts = (0..call.recording.attempts.len()).map(|index| call.attempt_span(index, id));
    once(call.call_span(id)).chain(attempts).collect()
}

impl Finished {
    fn call_span(&self, id: u64) -> Span {
        let recording = &self.recording;
        let mut span = self.span(Span::SERVER, id, recording.context.parent, self.began, self.ended);
        if !recording.is_grpc {
            span.set("url.scheme", "http");
            span.set_some("http.route", self.template());
        }
        let version = match recording.version {
            Version::HTTP_10 => "1.0",
            Version::HTTP_2 => "2",
            _ => "1.1",
        };
        span.set("network.protocol.version", version);
        span.set("breakerd.attempts", Value::Int(recording.attempts.len() as i64));
        span.set_some("breakerd.delivery", self.verdict.map(|verdict| verdict.name()));
        span.set_some("breakerd.key_hash", self.key.map(|key| key.to_string()));
        span.set_some("breakerd.upstream_request_id", self.upstream_request_id.as_deref());
        let flags = [
            ("breakerd.caller_left", self.caller_left),
            ("breakerd.would_block", self.would_block),
            ("breakerd.would_wait", self.would_wait),
        ];
        flags.into_iter().for_each(|(key, is_set)| span.set_some(key, is_set.then_some(Value::Bool(true))));
        span.end(self.end, recording.is_grpc);
        span.events = self.events(|waited| waited.wait != Wait::Connect);
        span
    }

    fn attempt_span(&self, index: usize, parent: u64) -> Span {
        let (attempt, is_grpc) = (&self.recording.attempts[index], self.recording.is_grpc);
        let (ended, end) = attempt.ended.unwrap_or((self.ended, self.end));
        let mut span = self.span(Span::CLIENT, attempt.id, Some(parent), attempt.began, ended);
        span.set_some("breakerd.upstream", self.target().map(|target| &*target.upstream));
        if let Some(url) = self.target().and_then(|target| target.url.as_ref()) {
            span.set("server.address", url.host());
            span.set_some("server.port", url.origin.port_u16());
            span.set_some("url.full", (!is_grpc).then(|| url.origin.to_string()));
        }
        if !is_grpc {
            span.set_some("url.template", self.template());
            span.set_some("http.request.resend_count", (index > 0).then_some(Value::Int(index as i64)));
        }
        span.set_some("breakerd.delivery", end.error.map(|code| code.verdict().name()));
        span.end(end, is_grpc);
        span.events =
            self.events(|waited| waited.wait == Wait::Connect && (attempt.began..ended).contains(&waited.began));
        span
    }

    /// With what a call and its attempts have in common.
    fn span(&self, kind: i32, id: u64, parent: Option<u64>, began: Duration, ended: Duration) -> Span {
        let mut span = Span {
            trace_id: self.recording.context.trace.0.to_be_bytes().into(),
            span_id: id.to_be_bytes().into(),
            parent_span_id: parent.map_or_else(Vec::new, |parent| parent.to_be_bytes().into()),
            kind,
            start_time_unix_nano: self.unix_nanos(began),
            end_time_unix_nano: self.unix_nanos(ended),
            ..Span::default()
        };
        if self.recording.is_grpc {
            let name = self.template().map(|template| template.trim_matches('/')).filter(|name| !name.is_empty());
            span.name = name.unwrap_or("grpc").to_owned();
            span.set("rpc.system.name", "grpc");
            span.set(
                "rpc.method",
                name.filter(|_| self.target().is_some_and(|target| target.is_one_method)).unwrap_or(OTHER),
            );
        } else {
            let method = Some(self.method).filter(|&method| method != "OTHER");
            span.name = once(method.unwrap_or("HTTP")).chain(self.template()).collect::<Vec<_>>().join(" ");
            span.set("http.request.method", method.unwrap_or(OTHER));
        }
        span.set_some("breakerd.route", self.target().map(|target| &*target.route));
        span
    }

    fn events(&self, is_wanted: impl Fn(&&Waited) -> bool) -> Vec<Event> {
        let event = |&Waited { wait, began, ended }: &Waited| {
            let name = match wait {
                Wait::Upload => "breakerd.wait.upload",
                Wait::RateLimit => "breakerd.wait.rate_limit",
                Wait::Silence => "breakerd.wait.silence",
                Wait::Journal => "breakerd.wait.journal",
                Wait::Connect => "breakerd.wait.connect",
                Wait::Backoff => "breakerd.wait.backoff",
            };
            let millis = Value::Double(ended.saturating_sub(began).as_micros() as f64 / 1000.0);
            let attributes = vec![KeyValue::new("breakerd.duration_ms", millis)];
            Event { time_unix_nano: self.unix_nanos(began), name: name.to_owned(), attributes }
        };
        self.recording.waits.iter().filter(is_wanted).map(event).collect()
    }

    fn target(&self) -> Option<&Target> {
        self.recording.target.as_deref()
    }

    fn template(&self) -> Option<&str> {
        self.target()?.template.as_deref()
    }

    /// Counted back from the end, so that a step of the system's clock can't bend a span.
    fn unix_nanos(&self, uptime: Duration) -> u64 {
        let before_end = self.ended.saturating_sub(uptime).as_nanos() as i128;
        (self.ended_at.as_nanosecond() - before_end).try_into().unwrap_or(0)
    }
}

impl Span {
    fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.attributes.push(KeyValue::new(key, value));
    }

    fn set_some(&mut self, key: &str, value: Option<impl Into<Value>>) {
        self.attributes.extend(value.map(|value| KeyValue::new(key, value)));
    }

    fn end(&mut self, End { status, grpc_status, error, outcome }: End, is_grpc: bool) {
        let grpc_status = error.filter(|_| is_grpc).map(grpc::Status::of_error).or(grpc_status);
        match grpc_status {
            Some(grpc_status) => self.set("rpc.response.status_code", grpc_status.name()),
            None => self.set_some("http.response.status_code", status),
        }
        self.set("breakerd.outcome", outcome.name());
        self.set_some("breakerd.error", error.map(Code::name));

        // A caller's mistake, or a decline, is an error to a client but not to a server.
        let least = if self.kind == Self::CLIENT { 400 } else { 500 };
        let status = grpc_status.map(grpc::Status::as_http).or(status);
        let error_type = match (error, status) {
            (Some(code), _) => (code.status() >= least).then(|| code.name().to_owned()),
            (None, Some(status)) if status >= least || outcome == CallOutcome::Failure => {
                Some(grpc_status.map_or_else(|| status.to_string(), |status| status.name().to_owned()))
            }
            (None, _) => None,
        };
        self.status = if error_type.is_some() { Status::ERROR } else { Status::UNSET };
        self.set_some("error.type", error_type);
    }
}
