//! Reads a gateway's response, and holds it back until it is whole. If it breaks off while it is held, the caller gets a
//! clean error. A response that is too large or too slow to hold is streamed instead.

use std::future::poll_fn;
use std::sync::{Arc, LazyLock};
use std::task::Poll;
use std::time::{Duration, SystemTime};

use hyper::header::{CONTENT_LENGTH, CONTENT_TYPE, HeaderName, HeaderValue};
use hyper::http::response::Parts;
use hyper::{StatusCode, Version};

use super::error::{Error, ErrorKind};
use super::state::Call;
use super::{grpc, send};
use crate::clock;
use crate::config::AnswerRule;
use crate::http::fields::{self, Field, Message};
use crate::http::headers;
use crate::http::payload::{Collector, Payload};
use crate::policy::Moment;
use crate::policy::memory::{LARGE_RESPONSE, ORDINARY, Priority};
use crate::policy::response::UpstreamResponse;
use crate::route::Route;
use crate::upstream::UpstreamBody;

const HOLD_BYTES: usize = 64 << 10;
/// This much can be held in all, because the last frame may go past `HOLD_BYTES`.
const MOST_HELD: usize = HOLD_BYTES + (16 << 10);
pub const HOLD_TIME: Duration = Duration::from_secs(1);

/// A response that is ready for the caller: either whole, or with the rest of its body still to stream.
pub struct HeldResponse {
    pub head: Parts,
    pub summary: UpstreamResponse,
    pub held: Payload,
    pub rest: Option<Box<RestOfBody>>,
}

/// The part of a response's body that has yet to come from the gateway.
pub struct RestOfBody {
    pub body: UpstreamBody,
    pub last_heard: Moment,
    /// The body may never end: it is an event stream, or a gRPC stream that has delivered a message.
    pub is_endless: bool,
    /// This is a gRPC response, so its real status comes at the end of the body.
    pub is_grpc: bool,
}

pub async fn hold(
    call: &mut Call,
    route: &Route,
    mut head: Parts,
    mut body: UpstreamBody,
) -> Result<HeldResponse, Error> {
    let is_grpc = call.grpc.is_some() && head.status == StatusCode::OK;
    if !is_grpc {
        route.live.counters.count_response(head.status.as_u16());
        call.delivery.response_began(head.status.as_u16());
    }
    let mut summary = read_and_rewrite_head(call, &mut head, &mut body)?;
    summary.is_listed_as_failure = route.config.breaker.failure_statuses.contains(summary.status);
    let changes_version = !call.is_http2_caller && body.http2().is_some();
    if let Some(download) = body.http2().filter(|_| changes_version) {
        download.length = headers::content_length(&head.headers);
    }
    // A response that a rule may yet turn into a failure is worth waiting for.
    let rules_need_body = route.config.answers.iter().any(|rule| rule.needs_body(summary.status));
    let hold_time = if rules_need_body { route.config.timeout } else { HOLD_TIME };
    let length = body.size_hint().exact().map(|length| length.min(MOST_HELD as u64) as usize);
    let mut held = Collector::default();
    let mut holds_until = None;
    while !body.is_end_stream() {
        let may_hold = held.len() < HOLD_BYTES && (held.len() <= ORDINARY || reserve_for_large_response(call));
        let mut frame = Poll::Pending;
        if may_hold {
            frame = poll_fn(|context| Poll::Ready(body.poll_frame(context))).await;
        }
        // Most bodies come with their heads, and so need neither the clock nor a timer.
        if frame.is_pending() {
            let last_heard = clock::now();
            let is_event_stream = is_event_stream(&head);
            if may_hold && !is_grpc && !is_event_stream && !body.waits_for_memory() {
                let holds_until = *holds_until.get_or_insert(last_heard + hold_time);
                let times_out = last_heard + route.config.timeout;
                let next = poll_fn(|context| body.poll_frame(context));
                match Box::pin(clock::before(holds_until.min(times_out), next)).await {
                    Some(next) => frame = Poll::Ready(next),
                    None if times_out <= holds_until => {
                        if let Some(download) = body.http2() {
                            download.retire_connection();
                        }
                        return Err(send::timeout_error(body.waits_for_memory()));
                    }
                    None => {}
                }
            }
            if frame.is_pending() {
                summary = with_rules(summary, &route.config.answers, &Message::new(&head.headers, None, &[]));
                summary.is_unread = rules_need_body;
                let is_endless = if is_grpc { held.len() > 0 } else { is_event_stream };
                let rest = Some(Box::new(RestOfBody { body, last_heard, is_endless, is_grpc }));
                return Ok(HeldResponse { head, summary, held: held.finish(), rest });
            }
        }
        let Poll::Ready(Some(frame)) = frame else { break };
        let frame = frame.map_err(|cause| send::broken_error(&cause, route))?;
        let capacity = if call.memory.fits_large_response { length.unwrap_or(MOST_HELD) } else { 0 };
        held.push(frame, capacity);
    }
    body.release();
    let mut held = held.finish();
    if let Some(trailers) = &mut held.trailers {
        headers::remove_where(trailers, is_not_relayed);
        if changes_version {
            headers::declare_trailers(&mut head.headers, trailers);
        }
    }
    let may_say_key_in_use = summary.status == 422 && call.record.key.is_some();
    if may_say_key_in_use || !route.config.answers.is_empty() {
        let judge = move |rules: &Arc<[AnswerRule]>, message: &Message<'_>| {
            let summary = with_rules(summary, rules, message);
            UpstreamResponse { says_key_in_use: may_say_key_in_use && is_adyens_key_in_use(message), ..summary }
        };
        summary = fields::read(&head.headers, None, &held.data, &route.config.answers, judge).await;
    }
    if let Some(grpc) = call.grpc.filter(|_| is_grpc) {
        summary.has_grpc_message = !held.data.is_empty();
        if summary.has_grpc_message {
            grpc.note_not_a_subscription(route);
        }
        let trailers_only = held.data.is_empty().then_some(&head.headers);
        grpc::read_status(held.trailers.as_deref().or(trailers_only), &mut summary, route);
    }
    Ok(HeldResponse { head, summary, held, rest: None })
}

/// Returns whether the name is one that a response must lose on its way to the caller. Only breakerd may use its own
/// headers, so that a gateway's 503 can never pass for `not_sent`.
pub fn is_not_relayed(name: &HeaderName) -> bool {
    is_own_or_hop_by_hop(name.as_str())
}

fn is_own_or_hop_by_hop(name: &str) -> bool {
    headers::is_hop_by_hop(name) || name.starts_with("breakerd-")
}

/// Returns whether there is memory to hold a large response. If there isn't, the response streams, and nothing waits.
fn reserve_for_large_response(call: &mut Call) -> bool {
    let memory = &mut call.memory;
    memory.fits_large_response =
        memory.fits_large_response || memory.reservation.try_grow(LARGE_RESPONSE, Priority::NewWork);
    memory.fits_large_response
}

/// Returns the summary with what a route's `answers` say of the response.
fn with_rules(mut summary: UpstreamResponse, rules: &[AnswerRule], message: &Message<'_>) -> UpstreamResponse {
    for rule in rules {
        let is_decided = summary.counts_as.is_some() && summary.outcome_rule.is_some();
        if !is_decided && rule.matches(summary.status, message) {
            summary.apply(rule.says);
        }
    }
    summary.is_unread = message.is_body_unreadable();
    summary
}

/// Adyen responds to a key that is still being processed with error code 704, and not always with status 409.
fn is_adyens_key_in_use(message: &Message<'_>) -> bool {
    static ERROR_CODE: LazyLock<Vec<Field>> =
        LazyLock::new(|| "/errorCode".parse().map(Field::Json).into_iter().collect());
    message.first_of(&ERROR_CODE).is_ok_and(|code| code == "704")
}

/// Summarises the head in one pass over its headers, and then removes those that are not relayed.
fn read_and_rewrite_head(
    call: &mut Call,
    head: &mut Parts,
    body: &mut UpstreamBody,
) -> Result<UpstreamResponse, Error> {
    let mut summary = UpstreamResponse { status: head.status.as_u16(), ..UpstreamResponse::default() };
    let mut has_connection = false;
    let mut has_unrelayed = false;
    let mut lengths = 0;
    let mut size = 0;
    call.record.upstream_request_id = None;
    for (name, value) in &head.headers {
        let name = name.as_str();
        size += headers::size(name, value);
        match name {
            "idempotent-replayed" => summary.is_replay = headers::is_any_of(value.as_bytes(), &["true"]),
            "retry-after" => summary.retry_after = retry_after(value),
            // These are the headers of Stripe, of Adyen, and of the APIs whose SDKs are made by Stainless.
            "stripe-should-retry" | "transient-error" | "x-should-retry" => {
                summary.forbids_retry |= headers::is_any_of(value.as_bytes(), &["false"]);
            }
            "request-id" => call.record.upstream_request_id = Some(value.clone()),
            "x-request-id" | "paypal-debug-id" | "cko-request-id" | "pspreference" | "x-correlation-id" => {
                call.record.upstream_request_id = head.headers.get("request-id").or(Some(value)).cloned();
            }
            "keep-alive" => {
                has_unrelayed = true;
                if let Some(timeout) = keep_alive_timeout(value) {
                    body.honour_keep_alive(timeout);
                }
            }
            "content-length" => lengths += headers::tokens(value).count(),
            "connection" => has_connection = true,
            _ => has_unrelayed |= is_own_or_hop_by_hop(name),
        }
    }
    // breakerd never asks for an upgrade, so a gateway that switches protocols is broken.
    if head.status == StatusCode::SWITCHING_PROTOCOLS || has_unrelayed && headers::has_unknown_coding(&head.headers) {
        return Err(ErrorKind::BadResponse.into());
    }
    if has_connection {
        headers::remove_connection(&mut head.headers);
    }
    if has_unrelayed {
        headers::remove_where(&mut head.headers, is_not_relayed);
    }
    // hyper has checked that repeated lengths agree, and writes a single one in their place.
    // HTTP/2 callers refuse a 204 that has a length.
    if lengths > 1 || head.status == StatusCode::NO_CONTENT {
        head.headers.remove(CONTENT_LENGTH);
    }
    head.version = Version::HTTP_11;
    if size > ORDINARY {
        call.memory.reservation.grow(size);
        call.memory.has_large_head = true;
    }
    if call.memory.has_large_head {
        body.note_large_head();
    }
    Ok(summary)
}

fn is_event_stream(head: &Parts) -> bool {
    let media_type =
        head.headers.get(CONTENT_TYPE).and_then(|value| value.as_bytes().split(|&byte| byte == b';').next());
    media_type.is_some_and(|media_type| headers::is_any_of(media_type.trim_ascii(), &["text/event-stream"]))
}

/// Reads the timeout from a value such as `timeout=5, max=100`.
fn keep_alive_timeout(value: &HeaderValue) -> Option<Duration> {
    headers::tokens(value).find_map(|parameter| {
        let (name, seconds) = str::from_utf8(parameter).ok()?.split_once('=')?;
        let seconds = seconds.trim_matches([' ', '"']).parse().ok()?;
        name.trim().eq_ignore_ascii_case("timeout").then(|| Duration::from_secs(seconds))
    })
}

/// Reads a `Retry-After`, which is either seconds or a date (RFC 9110, 10.2.3).
fn retry_after(value: &HeaderValue) -> Option<Duration> {
    let text = value.to_str().ok()?.trim();
    // Rust would also read NaN, inf and 1e9 as numbers.
    if text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.') {
        return Duration::try_from_secs_f64(text.parse::<f64>().ok()?.min(1e9)).ok();
    }
    Some(httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).unwrap_or_default())
}
