//! Turns a finished call into spans, by OpenTelemetry's conventions for HTTP and gRPC.
//!
//! The conventions ask for the request's path in `url.path`, `url.full` and `rpc.method`. A path may hold private data,
//! so spans give only the route's `path` pattern.

use std::iter::once;
use std::time::Duration;

use hyper::Version;
use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::trace::v1::span::{Event, SpanKind};
use opentelemetry_proto::tonic::trace::v1::status::StatusCode;
use opentelemetry_proto::tonic::trace::v1::{Span, Status};

use super::context::new_span_id;
use super::labels::RouteLabels;
use super::otlp::Attributes;
use super::recording::{FinishedCall, SpanEnd, Wait, WaitInterval};
use crate::policy::code::Code;
use crate::policy::grpc;
use crate::policy::health::CallOutcome;

/// The value that the conventions give a method that can't be named.
const OTHER: &str = "_OTHER";

/// Returns the call's own span, followed by a child span for each attempt.
pub fn of(call: FinishedCall) -> Vec<Span> {
    let id = new_span_id();
    let attempts = (0..call.recording.attempts.len()).map(|index| call.attempt_span(index, id));
    once(call.call_span(id)).chain(attempts).collect()
}

impl FinishedCall {
    fn call_span(&self, id: u64) -> Span {
        let recording = &self.recording;
        let (name, mut attributes) = self.name_and_attributes();
        if !recording.is_grpc {
            attributes.text("url.scheme", "http");
            attributes.text("http.route", self.template());
        }
        let version = match recording.version {
            Version::HTTP_10 => "1.0",
            Version::HTTP_2 => "2",
            _ => "1.1",
        };
        attributes.text("network.protocol.version", version);
        attributes.number("breakerd.attempts", Some(recording.attempts.len() as i64));
        attributes.text("breakerd.delivery", self.verdict.map(|verdict| verdict.name()));
        attributes.text("breakerd.key_hash", self.key.map(|key| key.to_string()).as_deref());
        attributes.text("breakerd.upstream_request_id", self.upstream_request_id.as_deref());
        attributes.add("breakerd.caller_left", self.caller_left.then_some(Value::BoolValue(true)));
        attributes.add("breakerd.would_block", self.would_block.then_some(Value::BoolValue(true)));
        attributes.add("breakerd.would_wait", self.would_wait.then_some(Value::BoolValue(true)));
        let status = Some(self.describe_end(self.end, SpanKind::Server, &mut attributes));
        let events = self.events(|waited| waited.wait != Wait::Connect);
        let span = self.span(SpanKind::Server, id, recording.context.parent, self.began, self.ended);
        Span { name, attributes: attributes.0, events, status, ..span }
    }

    fn attempt_span(&self, index: usize, parent: u64) -> Span {
        let attempt = &self.recording.attempts[index];
        let (ended, end) = attempt.ended.unwrap_or((self.ended, self.end));
        let (name, mut attributes) = self.name_and_attributes();
        attributes.text("breakerd.upstream", self.labels().map(|labels| &*labels.upstream));
        let url = self.labels().and_then(|labels| labels.url.as_ref());
        attributes.text("server.address", url.map(|url| url.host()));
        attributes.number("server.port", url.and_then(|url| url.origin.port_u16()));
        if !self.recording.is_grpc {
            attributes.text("url.full", url.map(|url| url.origin.to_string()).as_deref());
            attributes.text("url.template", self.template());
            attributes.number("http.request.resend_count", (index > 0).then_some(index as i64));
        }
        attributes.text("breakerd.delivery", end.error.map(|code| code.verdict().name()));
        let status = Some(self.describe_end(end, SpanKind::Client, &mut attributes));
        let events =
            self.events(|waited| waited.wait == Wait::Connect && (attempt.began..ended).contains(&waited.began));
        let span = self.span(SpanKind::Client, attempt.id, Some(parent), attempt.began, ended);
        Span { name, attributes: attributes.0, events, status, ..span }
    }

    /// Returns a span of this call's trace that has only its ids, its kind and its times.
    fn span(&self, kind: SpanKind, id: u64, parent: Option<u64>, began: Duration, ended: Duration) -> Span {
        Span {
            trace_id: self.recording.context.trace.0.to_be_bytes().into(),
            span_id: id.to_be_bytes().into(),
            parent_span_id: parent.map_or_else(Vec::new, |parent| parent.to_be_bytes().into()),
            kind: kind.into(),
            start_time_unix_nano: self.unix_nanos(began),
            end_time_unix_nano: self.unix_nanos(ended),
            ..Span::default()
        }
    }

    /// Returns the name and the attributes that the call's span and its attempts' spans have in common.
    fn name_and_attributes(&self) -> (String, Attributes) {
        let mut attributes = Attributes::default();
        let name = if self.recording.is_grpc {
            let name = self.template().map(|template| template.trim_matches('/')).filter(|name| !name.is_empty());
            let is_one_method = self.labels().is_some_and(|labels| labels.is_one_method);
            attributes.text("rpc.system.name", "grpc");
            attributes.text("rpc.method", name.filter(|_| is_one_method).unwrap_or(OTHER));
            name.unwrap_or("grpc").to_owned()
        } else {
            let method = Some(self.method).filter(|&method| method != "OTHER");
            attributes.text("http.request.method", method.unwrap_or(OTHER));
            once(method.unwrap_or("HTTP")).chain(self.template()).collect::<Vec<_>>().join(" ")
        };
        attributes.text("breakerd.route", self.labels().map(|labels| &*labels.route));
        (name, attributes)
    }

    /// Adds the attributes that say how a call or an attempt ended, and returns its span's status.
    fn describe_end(&self, end: SpanEnd, kind: SpanKind, attributes: &mut Attributes) -> Status {
        let SpanEnd { status, grpc_status, error, outcome } = end;
        let grpc_status = error.filter(|_| self.recording.is_grpc).map(grpc::Status::of_error).or(grpc_status);
        match grpc_status {
            Some(grpc_status) => attributes.text("rpc.response.status_code", grpc_status.name()),
            None => attributes.number("http.response.status_code", status),
        }
        attributes.text("breakerd.outcome", outcome.name());
        attributes.text("breakerd.error", error.map(Code::name));

        // By the conventions, a 4xx status such as a decline is an error on a client's span but not on a server's.
        let least = if kind == SpanKind::Client { 400 } else { 500 };
        let error_type = match (error, grpc_status.map(grpc::Status::as_http).or(status)) {
            (Some(code), _) => (code.status() >= least).then(|| code.name().to_owned()),
            (None, Some(status)) if status >= least || outcome == CallOutcome::Failure => {
                Some(grpc_status.map_or_else(|| status.to_string(), |status| status.name().to_owned()))
            }
            (None, _) => None,
        };
        attributes.text("error.type", error_type.as_deref());
        let code = if error_type.is_some() { StatusCode::Error } else { StatusCode::Unset };
        Status { code: code.into(), ..Status::default() }
    }

    /// Returns an event for each of the call's waits that `is_wanted` accepts.
    fn events(&self, is_wanted: impl Fn(&&WaitInterval) -> bool) -> Vec<Event> {
        let event = |&WaitInterval { wait, began, ended }: &WaitInterval| {
            let millis = ended.saturating_sub(began).as_micros() as f64 / 1000.0;
            let mut attributes = Attributes::default();
            attributes.add("breakerd.duration_ms", Some(Value::DoubleValue(millis)));
            let time_unix_nano = self.unix_nanos(began);
            Event { time_unix_nano, name: wait.to_string(), attributes: attributes.0, ..Event::default() }
        };
        self.recording.waits.iter().filter(is_wanted).map(event).collect()
    }

    fn labels(&self) -> Option<&RouteLabels> {
        self.recording.labels.as_deref()
    }

    fn template(&self) -> Option<&str> {
        self.labels()?.template.as_deref()
    }

    /// Converts an uptime to nanoseconds since the Unix epoch. It counts back from the call's end, so that a jump of
    /// the system clock can't change a span's length.
    fn unix_nanos(&self, uptime: Duration) -> u64 {
        let before_end = self.ended.saturating_sub(uptime).as_nanos() as i128;
        (self.ended_at.as_nanosecond() - before_end).try_into().unwrap_or(0)
    }
}
