//! An upstream's answer: what it says, and holding it back while it could still turn into a clean error.

use std::future::poll_fn;
use std::task::Poll;
use std::time::{Duration, SystemTime};

use hyper::header::{CONNECTION, CONTENT_LENGTH, CONTENT_TYPE, HeaderName, HeaderValue};
use hyper::http::response::Parts;
use hyper::{StatusCode, Version};

use super::error::Error;
use super::{Call, grpc, headers};
use crate::clock;
use crate::http::fields::Message;
use crate::http::payload::{Collector, Payload};
use crate::memory::Reservation;
use crate::policy::Moment;
use crate::policy::health::{CallOutcome, UpstreamResponse as Facts};
use crate::policy::memory::ORDINARY;
use crate::route::Route;
use crate::telemetry::CallRecord;
use crate::upstream::{Broken, Source};

const HOLD_BYTES: usize = 64 << 10;
/// With the frame that goes past that.
const MOST_HELD: usize = HOLD_BYTES + (16 << 10);
pub const HOLD_TIME: Duration = Duration::from_secs(1);

pub struct Answer {
    pub head: Parts,
    pub facts: Facts,
    pub held: Payload,
    /// What is still to come of an answer that was too large or too slow to hold.
    pub rest: Option<Rest>,
}

pub struct Rest {
    pub source: Source,
    pub last_heard: Moment,
    /// An event stream, or a gRPC stream that has delivered a message: it has no end to wait for.
    pub is_endless: bool,
    /// What is known so far of a gRPC answer, whose status is still to come.
    pub grpc: Option<Facts>,
}

impl Call {
    pub(super) async fn hold(&mut self, mut head: Parts, mut source: Source, route: &Route) -> Result<Answer, Error> {
        let is_grpc = self.grpc.is_some() && head.status == StatusCode::OK;
        if !is_grpc {
            route.live.counters.count_answer(head.status.as_u16());
        }
        let (mut facts, head_size) = read_and_rewrite(&mut head, &mut source, &mut self.record)?;
        if head_size > ORDINARY {
            self.caller.signals.keep_heads_memory(Reservation::take(head_size));
        }
        if head_size.max(self.head_size) > ORDINARY {
            source.note_large_head();
        }
        let changes_version = matches!(source, Source::Http2(_)) && !self.is_http2;
        if let (Source::Http2(download), true) = (&mut source, changes_version) {
            download.length = head.headers.get(CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse().ok());
        }
        // An answer that a rule may yet turn into a failure is worth waiting for.
        let needs_body = route.config.answers.iter().any(|rule| rule.needs_body(facts.status));
        let hold_time = if needs_body { route.config.timeout } else { HOLD_TIME };
        let length = source.size_hint().exact().map(|length| length.min(MOST_HELD as u64) as usize);
        let mut held = Collector::default();
        // The clock is read only if the body has to be waited for.
        let mut release = None;
        while !source.is_end_stream() {
            let may_hold = held.len() < HOLD_BYTES && source.may_be_held();
            let arrived = match may_hold {
                true => poll_fn(|context| Poll::Ready(source.poll_frame(context))).await,
                false => Poll::Pending,
            };
            let frame = match arrived {
                Poll::Ready(frame) => frame,
                Poll::Pending => {
                    let last_heard = clock::now();
                    let release = *release.get_or_insert(last_heard + hold_time);
                    let silence = last_heard + route.config.timeout;
                    let next = poll_fn(|context| source.poll_frame(context));
                    let waited = match !may_hold || is_grpc || is_event_stream(&head) {
                        true => None,
                        false => Some(Box::pin(clock::before(release.min(silence), next)).await),
                    };
                    match waited {
                        Some(Some(frame)) => frame,
                        Some(None) if silence <= release && !source.is_waiting_for_memory() => {
                            source.retire_connection();
                            return Err(Error::TIMED_OUT);
                        }
                        _ => {
                            facts.counts_as = by_rules(route, &head, &[]);
                            let is_endless = if is_grpc { held.len() > 0 } else { is_event_stream(&head) };
                            let rest = Some(Rest { source, last_heard, is_endless, grpc: is_grpc.then_some(facts) });
                            return Ok(Answer { head, facts, held: held.finish(), rest });
                        }
                    }
                }
            };
            let Some(frame) = frame.transpose().map_err(|cause| failure(&cause, route))? else { break };
            held.push(frame, length.unwrap_or(if held.len() > ORDINARY { MOST_HELD } else { 0 }));
        }
        self.caller.signals.keep_answers_memory(source.release());
        let mut held = held.finish();
        if let Some(trailers) = &mut held.trailers {
            headers::remove_where(trailers, is_not_relayed);
            if changes_version {
                headers::declare_trailers(&mut head.headers, trailers);
            }
        }
        facts.counts_as = by_rules(route, &head, &held.data);
        if let Some(grpc) = self.grpc.filter(|_| is_grpc) {
            grpc.note_whole_answer(!held.data.is_empty(), route);
            let only_head = held.data.is_empty().then_some(&head.headers);
            grpc::read_status(held.trailers.as_deref().or(only_head), &mut facts, route);
        }
        Ok(Answer { head, facts, held, rest: None })
    }
}

fn by_rules(route: &Route, head: &Parts, body: &[u8]) -> Option<CallOutcome> {
    let answer = Message::new(&head.headers, None, body);
    route
        .config
        .answers
        .iter()
        .find(|rule| rule.matches(head.status.as_u16(), &answer))
        .and_then(|rule| rule.says.counts_as)
}

/// The error for a connection that failed once the request may have left. Its cause goes to the log.
pub fn failure(broken: &Broken, route: &Route) -> Error {
    route.upstream.log_cause("the exchange with the upstream broke off", &*broken.cause);
    let error = if broken.is_malformed { Error::BAD_RESPONSE } else { Error::CONNECTION_LOST };
    if broken.is_counted { Error { outcome: CallOutcome::Ignored, ..error } } else { error }
}

/// Also gives the head's size.
fn read_and_rewrite(head: &mut Parts, source: &mut Source, record: &mut CallRecord) -> Result<(Facts, usize), Error> {
    let mut facts = Facts::of(head.status.as_u16());
    record.upstream_request_id = None;
    let (mut has_connection, mut has_unwanted, mut lengths, mut size) = (false, false, 0, 0);
    for (name, value) in &head.headers {
        size += headers::size(name, value);
        match name.as_str() {
            "idempotent-replayed" => facts.is_replay = headers::is_any_of(value.as_bytes(), &["true"]),
            "retry-after" => facts.retry_after = retry_after(value),
            // Stripe's, Adyen's, and that of the APIs whose SDKs are made by Stainless.
            "stripe-should-retry" | "transient-error" | "x-should-retry" => {
                facts.forbids_retry |= headers::is_any_of(value.as_bytes(), &["false"]);
            }
            "request-id" => record.upstream_request_id = Some(value.clone()),
            "x-request-id" | "paypal-debug-id" | "cko-request-id" | "pspreference" | "x-correlation-id" => {
                record.upstream_request_id = head.headers.get("request-id").or(Some(value)).cloned();
            }
            "keep-alive" => {
                has_unwanted = true;
                keep_alive_timeout(value).inspect(|&timeout| source.honour_keep_alive(timeout));
            }
            "content-length" => lengths += headers::tokens(value).count(),
            _ if name == CONNECTION => has_connection = true,
            _ => has_unwanted |= is_not_relayed(name),
        }
    }
    // No upgrade is ever asked for.
    if head.status == StatusCode::SWITCHING_PROTOCOLS || has_unwanted && headers::has_unknown_coding(&head.headers) {
        return Err(Error::BAD_RESPONSE);
    }
    if has_connection {
        headers::remove_connection(&mut head.headers);
    }
    if has_unwanted {
        headers::remove_where(&mut head.headers, is_not_relayed);
    }
    // hyper has checked that repeated lengths agree, and writes a single one in their place.
    // HTTP/2 callers refuse a 204 that has one.
    if lengths > 1 || head.status == StatusCode::NO_CONTENT {
        head.headers.remove(CONTENT_LENGTH);
    }
    head.version = Version::HTTP_11;
    Ok((facts, size))
}

/// Only breakerd may speak in its own headers: a gateway's 503 must never pass for `not_sent`.
pub fn is_not_relayed(name: &HeaderName) -> bool {
    headers::is_hop_by_hop(name) || name.as_str().starts_with("breakerd-")
}

fn is_event_stream(head: &Parts) -> bool {
    let media_type =
        head.headers.get(CONTENT_TYPE).and_then(|value| value.as_bytes().split(|&byte| byte == b';').next());
    media_type.is_some_and(|media_type| headers::is_any_of(media_type.trim_ascii(), &["text/event-stream"]))
}

/// From `Keep-Alive: timeout=5, max=100`.
fn keep_alive_timeout(value: &HeaderValue) -> Option<Duration> {
    headers::tokens(value).find_map(|parameter| {
        let (name, seconds) = str::from_utf8(parameter).ok()?.split_once('=')?;
        let seconds = seconds.trim_matches([' ', '"']).parse().ok()?;
        name.trim().eq_ignore_ascii_case("timeout").then(|| Duration::from_secs(seconds))
    })
}

/// Seconds, or a date (RFC 9110, 10.2.3).
fn retry_after(value: &HeaderValue) -> Option<Duration> {
    let text = value.to_str().ok()?.trim();
    // Rust would also read NaN, inf and 1e9 as numbers.
    if text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.') {
        return Duration::try_from_secs_f64(text.parse::<f64>().ok()?.min(1e9)).ok();
    }
    Some(httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).unwrap_or_default())
}
