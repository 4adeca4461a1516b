//! What is particular to a gRPC call: how it is known, its deadline, its status, and whether it is a subscription.

use std::ops::ControlFlow;
use std::time::Duration;

use hyper::header::{CONTENT_TYPE, HeaderName};
use hyper::http::request::Parts;
use hyper::{HeaderMap, Method, Version};

use super::{Call, headers};
use crate::call::Signal;
use crate::clock;
use crate::policy::Moment;
use crate::policy::code::Code;
use crate::policy::grpc::Status;
use crate::policy::health::{CallOutcome, UpstreamResponse as Facts};
use crate::route::Route;

pub const STATUS: HeaderName = HeaderName::from_static("grpc-status");
pub const MESSAGE: HeaderName = HeaderName::from_static("grpc-message");
pub const PUSHBACK: HeaderName = HeaderName::from_static("grpc-retry-pushback-ms");
/// Clients round a deadline up, and it has taken some time to get here.
const DEADLINE_SLACK: Duration = Duration::from_millis(20);
/// An answer that is still open this long after a message is a subscription.
const STAYS_OPEN: Duration = Duration::from_secs(1);
const MOST_SUBSCRIPTIONS: usize = 64;

#[derive(Clone, Copy)]
pub struct Grpc {
    /// From then on, a cancellation is taken for the end of the caller's patience.
    runs_out: Option<Moment>,
    /// A hash of its path.
    method: u32,
    /// When its answer was first seen to be open after a message.
    streams_since: Option<Moment>,
}

impl Grpc {
    /// Takes the head as the caller sent it. gRPC-Web is plain HTTP here.
    pub fn of(head: &Parts, now: Moment) -> Option<Self> {
        let content_type = (head.version == Version::HTTP_2).then(|| head.headers.get(CONTENT_TYPE))??;
        let media_type = content_type.as_bytes().split(|byte| b"+;".contains(byte)).next()?;
        (head.method == Method::POST && headers::is_any_of(media_type.trim_ascii(), &["application/grpc"])).then(|| {
            let timeout = head.headers.get("grpc-timeout").and_then(|timeout| parse_timeout(timeout.to_str().ok()?));
            Self {
                runs_out: timeout.map(|timeout| now + timeout.mul_f64(0.9).saturating_sub(DEADLINE_SLACK)),
                method: crc32fast::hash(head.uri.path().as_bytes()),
                streams_since: None,
            }
        })
    }

    /// Servers send nothing before the first message, so only the method's past tells a quiet subscription from a hang.
    pub fn is_subscription(self, route: &Route) -> bool {
        route.live.subscriptions.lock().contains(&self.method)
    }

    pub fn note_whole_answer(self, has_message: bool, route: &Route) {
        if has_message {
            route.live.subscriptions.lock().retain(|&method| method != self.method);
        }
    }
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

/// Completes the facts from the last fields of an answer. One that ends with no status has failed, as clients see it too.
pub fn read_status(last: Option<&HeaderMap>, facts: &mut Facts, route: &Route) {
    let field = |name| last?.get(name)?.to_str().ok();
    let status = field(STATUS).and_then(|code| Status::numbered(code.parse().ok()?)).unwrap_or(Status::UNKNOWN);
    facts.grpc_status = Some(status);
    facts.status = status.as_http();
    facts.counts_as.get_or_insert(status.outcome(route.config.breaker.failure_grpc_statuses));
    match field(PUSHBACK).map(str::parse::<u32>) {
        Some(Ok(millis)) => facts.retry_after = Some(Duration::from_millis(millis.into())),
        Some(Err(_)) => facts.forbids_retry = true,
        None => {}
    }
    route.live.counters.count_grpc_answer(status);
}

impl Call {
    /// For a streaming answer that has nothing just now. It breaks if the stream must end because breakerd is stopping:
    /// left to end with the process, it would be an UNAVAILABLE with no verdict.
    pub(super) fn look_at_stream(&mut self, has_delivered: bool, route: &Route, now: Moment) -> ControlFlow<()> {
        let Some(grpc) = &mut self.grpc else { return ControlFlow::Continue(()) };
        let stays_open = has_delivered && now >= *grpc.streams_since.get_or_insert(now) + STAYS_OPEN;
        if stays_open {
            let mut known = route.live.subscriptions.lock();
            if known.len() < MOST_SUBSCRIPTIONS && !known.contains(&grpc.method) {
                known.push(grpc.method);
            }
        }
        let (proxy, only_listens) = (&self.caller.proxy, stays_open && !self.delivery.is_write());
        match proxy.has_drain_ended(now) || proxy.is_draining() && only_listens {
            true => ControlFlow::Break(()),
            false => ControlFlow::Continue(()),
        }
    }

    /// A server ends a call at its caller's deadline, however short. That is its failure only if the wait was unusual.
    pub(super) fn excuse_short_deadline(&mut self) {
        let (Some(grpc), Some(route), CallOutcome::Failure) = (self.grpc, &self.route, self.record.outcome) else {
            return;
        };
        let now = clock::now();
        let was_ended = match self.record.error {
            Some(code) => code == Code::ConnectionLost,
            None => self.record.grpc_status == Some(Status::DEADLINE_EXCEEDED),
        };
        let was_alive = grpc.streams_since.is_some() || grpc.is_subscription(route);
        if was_ended
            && grpc.runs_out.is_some_and(|runs_out| now >= runs_out)
            && (was_alive || self.permit.as_ref().is_some_and(|permit| route.has_waited_usually(permit, now)))
        {
            self.record.outcome = CallOutcome::Ignored;
        }
    }

    /// Whether the gateway should be told to stop. At a deadline it stops by itself, and the breaker must see how.
    pub(super) fn is_cancelled(&self) -> bool {
        self.caller.signals.has(Signal::Cancelled)
            && self.grpc.is_some_and(|grpc| grpc.runs_out.is_none_or(|runs_out| clock::now() < runs_out))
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
