//! What is particular to a gRPC call: its deadline, its status, and whether its method is a subscription.

use std::time::Duration;

use hyper::header::{CONTENT_TYPE, HeaderName, HeaderValue};
use hyper::http::request::Parts;
use hyper::{HeaderMap, Method, Request, Version};

use crate::http::headers;
use crate::policy::Moment;
use crate::policy::admission::Permit;
use crate::policy::code::Code;
use crate::policy::grpc::Status;
use crate::policy::health::CallOutcome;
use crate::policy::response::UpstreamResponse;
use crate::route::Route;
use crate::telemetry::CallRecord;

pub const STATUS: HeaderName = HeaderName::from_static("grpc-status");
pub const MESSAGE: HeaderName = HeaderName::from_static("grpc-message");
pub const PUSHBACK: HeaderName = HeaderName::from_static("grpc-retry-pushback-ms");
const TIMEOUT: HeaderName = HeaderName::from_static("grpc-timeout");

/// A caller's deadline may be this much earlier than it says, because clients round up and the request takes time.
const DEADLINE_SLACK: Duration = Duration::from_millis(20);
/// A first attempt keeps the caller's `grpc-timeout` unchanged, unless it has spent this long in breakerd.
const NOTICEABLE_DELAY: Duration = Duration::from_millis(100);
/// A method whose response is still open this long after a message is a subscription.
const STAYS_OPEN: Duration = Duration::from_secs(1);
const MOST_SUBSCRIPTIONS: usize = 64;

#[derive(Clone, Copy)]
pub struct GrpcCall {
    arrived: Moment,
    /// This is the caller's `grpc-timeout`.
    timeout: Option<Duration>,
    /// This is a hash of the path, which names the method.
    method: u32,
    /// The response was first seen to be open after a message at this time.
    streams_since: Option<Moment>,
}

impl GrpcCall {
    /// Recognises a gRPC call by the head that the caller sent. gRPC-Web is treated as plain HTTP.
    pub fn of(head: &Parts, arrived: Moment) -> Option<Self> {
        if head.version != Version::HTTP_2 || head.method != Method::POST {
            return None;
        }
        let media_type = head.headers.get(CONTENT_TYPE)?.as_bytes().split(|byte| b"+;".contains(byte)).next()?;
        headers::is_any_of(media_type.trim_ascii(), &["application/grpc"]).then(|| Self {
            arrived,
            timeout: head.headers.get(TIMEOUT).and_then(|timeout| parse_timeout(timeout.to_str().ok()?)),
            method: crc32fast::hash(head.uri.path().as_bytes()),
            streams_since: None,
        })
    }

    /// Sets `grpc-timeout` to the time that is left, so that the server stops when the caller does.
    pub fn reduce_timeout(self, headers: &mut HeaderMap, is_retry: bool, now: Moment) {
        let spent = now.saturating_sub(self.arrived);
        let Some(timeout) = self.timeout.filter(|_| is_retry || spent >= NOTICEABLE_DELAY) else { return };
        // The protocol allows eight digits, and no zero. Past that, the little that has been spent doesn't matter.
        let millis = timeout.saturating_sub(spent).as_millis().max(1);
        if let Some(left) = HeaderValue::try_from(format!("{millis}m")).ok().filter(|_| millis < 100_000_000) {
            headers.insert(TIMEOUT, left);
        }
    }

    /// Returns whether the call is in the last tenth of its deadline, where a cancellation means that time ran out.
    pub fn is_near_deadline(self, now: Moment) -> bool {
        self.timeout.is_some_and(|timeout| now >= self.arrived + timeout.mul_f64(0.9).saturating_sub(DEADLINE_SLACK))
    }

    /// Returns whether the call failed only because its caller's deadline was short. A server ends a call at its
    /// deadline, however short, and that counts against the server only if the wait was longer than usual.
    pub fn failed_by_short_deadline(self, record: &CallRecord, route: &Route, permit: &Permit, now: Moment) -> bool {
        let was_ended_by_server = match record.error {
            Some(code) => code == Code::ConnectionLost,
            None => record.grpc_status == Some(Status::DEADLINE_EXCEEDED),
        };
        record.outcome == CallOutcome::Failure
            && was_ended_by_server
            && self.is_near_deadline(now)
            && (self.streams_since.is_some()
                || self.is_subscription(route)
                || route.is_within_usual_latency(permit, now))
    }

    /// Returns whether earlier calls showed this method to be a subscription. Servers send nothing before the first
    /// message, so nothing else tells a quiet subscription from a hang.
    pub fn is_subscription(self, route: &Route) -> bool {
        route.live.subscriptions.lock().contains(&self.method)
    }

    /// Notes that the response is still open after a message. Returns whether that has lasted long enough to make the
    /// method a subscription.
    pub fn note_still_open(&mut self, route: &Route, now: Moment) -> bool {
        if now < *self.streams_since.get_or_insert(now) + STAYS_OPEN {
            return false;
        }
        let mut known = route.live.subscriptions.lock();
        if known.len() < MOST_SUBSCRIPTIONS && !known.contains(&self.method) {
            known.push(self.method);
        }
        true
    }

    /// Notes that this method has sent a message and ended at once.
    pub fn note_not_a_subscription(self, route: &Route) {
        route.live.subscriptions.lock().retain(|&method| method != self.method);
    }
}

/// Completes `summary` from a response's trailers, or from its head if that is all it has, and counts the status.
pub fn read_status(trailers: Option<&HeaderMap>, summary: &mut UpstreamResponse, route: &Route) {
    let status = parse_trailers(trailers, summary);
    summary.is_listed_as_failure = route.config.breaker.failure_grpc_statuses.contains(status);
    route.live.counters.count_grpc_response(status);
}

/// Reads the status and the retry pushback. A response with no status has failed, which is how clients see it too.
fn parse_trailers(trailers: Option<&HeaderMap>, summary: &mut UpstreamResponse) -> Status {
    let field = |name| trailers?.get(name)?.to_str().ok();
    let status = field(STATUS).and_then(|code| Status::numbered(code.parse().ok()?)).unwrap_or(Status::UNKNOWN);
    summary.grpc_status = Some(status);
    summary.status = status.as_http();
    match field(PUSHBACK).map(str::parse::<u32>) {
        Some(Ok(millis)) => summary.retry_after = Some(Duration::from_millis(millis.into())),
        Some(Err(_)) => summary.forbids_retry = true,
        None => {}
    }
    status
}

fn parse_timeout(text: &str) -> Option<Duration> {
    let (number, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    Some(unit * number.parse().ok()?)
}

/// Feeds lines of `bytes` to everything that reads gRPC's headers and trailers. breakerd reads no gRPC message.
#[doc(hidden)]
pub fn fuzz_grpc(bytes: &[u8]) {
    let (mut head, ()) = Request::new(()).into_parts();
    (head.method, head.version) = (Method::POST, Version::HTTP_2);
    let values = bytes.split(|&byte| byte == b'\n').filter_map(|line| HeaderValue::from_bytes(line).ok());
    head.headers = [CONTENT_TYPE, TIMEOUT, STATUS, PUSHBACK].into_iter().zip(values).collect();
    parse_trailers(Some(&head.headers), &mut UpstreamResponse::default());
    if let Some(call) = GrpcCall::of(&head, Moment::ZERO) {
        call.is_near_deadline(STAYS_OPEN);
        call.reduce_timeout(&mut head.headers, true, STAYS_OPEN);
        let reduced = GrpcCall::of(&head, Moment::ZERO).and_then(|call| call.timeout);
        assert!(reduced <= call.timeout.map(|timeout| timeout.max(Duration::from_millis(1))));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timeout_has_a_number_and_a_unit() {
        assert_eq!(parse_timeout("1974m"), Some(Duration::from_millis(1974)));
        assert_eq!(parse_timeout("99999999H"), Some(Duration::from_secs(99_999_999 * 3600)));
        for malformed in ["", "S", "2", "2s", "-2S", "99999999999999999999S", "2é"] {
            assert_eq!(parse_timeout(malformed), None, "{malformed}");
        }
    }
}
