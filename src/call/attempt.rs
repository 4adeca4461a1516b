//! Phase 5: make attempts until one has a result that the caller should get.
//!
//! This is the only way to a gateway, and so the only place that tells `Delivery` what was sent.

use std::pin::pin;

use hyper::http::response::Parts;
use hyper::{Request, StatusCode};

use super::error::{Error, ErrorKind};
use super::hold::{self, HeldResponse};
use super::rate_limit;
use super::request::OutgoingRequest;
use super::send::{self, NoResponse};
use super::signals::Signal;
use super::state::Call;
use crate::clock;
use crate::http::payload::Payload;
use crate::memory::Reservation;
use crate::policy::code::Code;
use crate::policy::delivery::Relay;
use crate::policy::health::CallOutcome;
use crate::policy::memory::{LARGE_RESPONSE, ORDINARY, Priority};
use crate::policy::pool::Loss;
use crate::policy::retry::Conditions;
use crate::policy::{Moment, halfway};
use crate::route::Route;
use crate::telemetry::trace::{SpanEnd, Wait};
use crate::upstream::{Lease, LeaseOrigin, UpstreamBody, Version};

/// This many refused HTTP/2 streams don't count as attempts. A gateway that restarts refuses every stream that is on
/// its way, which is more than the retry budget has room for.
const FREE_REFUSALS: u8 = 3;

/// Returns the result that the caller should get. The route's limiter may cut the attempts short if they hang.
pub async fn attempt(call: &mut Call, route: &Route, request: &mut OutgoingRequest) -> Result<HeldResponse, Error> {
    let signals = call.caller.signals.clone();
    let result = signals.unless(Signal::CutOff, pin!(attempt_and_retry(call, route, request))).await;
    result.unwrap_or_else(|| {
        Err(if call.delivery.maybe_sent() { ErrorKind::CutOff } else { ErrorKind::TooManyCalls }.into())
    })
}

async fn attempt_and_retry(
    call: &mut Call,
    route: &Route,
    request: &mut OutgoingRequest,
) -> Result<HeldResponse, Error> {
    let mut earlier: Option<Box<_>> = None;
    loop {
        call.delivery.begin_attempt();
        call.trace.begin_attempt(request.message.as_mut().map(Request::headers_mut));
        let mut result = attempt_once(call, route, request).await;
        trace_result(call, &result);
        let summary = match &result {
            // The attempt stays unfinished, since the caller ended it and the gateway didn't.
            Err(error) if error.kind == ErrorKind::Cancelled => return result,
            result => result.as_ref().map(|response| response.summary).map_err(Error::code),
        };
        if call.delivery.end_attempt(summary) == Relay::Earlier
            && let Some(earlier) = earlier.take()
        {
            (result, call.record.upstream_request_id, _) = *earlier;
        }
        if summary.is_ok_and(|response| !route.config.retry.statuses.contains(response.status)) {
            return result;
        }
        let Some(memory) = reserve_to_keep(&result) else { return result };
        // These are boxed so that the many calls that need one attempt don't carry room for a second.
        let kept = Box::new((result, call.record.upstream_request_id.clone(), memory));
        let Some(now) = Box::pin(wait_to_retry(call, route, request)).await else { return kept.0 };
        request.now = now;
        request.has_waited = false;
        earlier = Some(kept);
    }
}

/// Reserves the memory for keeping a result during the next attempt, whose response may be just as large. Returns
/// `None` if there is no room.
fn reserve_to_keep(result: &Result<HeldResponse, Error>) -> Option<Reservation> {
    match result {
        Ok(response) if response.rest.is_some() || response.held.data.len() > ORDINARY => {
            Reservation::try_new(LARGE_RESPONSE, Priority::NewWork)
        }
        _ => Some(Reservation::default()),
    }
}

async fn attempt_once(call: &mut Call, route: &Route, request: &mut OutgoingRequest) -> Result<HeldResponse, Error> {
    let started = request.now;
    let latest = halfway(request.deadline, started);
    let mut booked = None;
    // This loop replaces a connection that provably did not process the request, which costs no attempt.
    loop {
        let lease = match route.upstream.pooled(call.caller.worker, call.upstream_version(route)) {
            Some(lease) => lease,
            // This is boxed so that the calls that find a connection don't carry a TLS handshake's state.
            None => Box::pin(connect(call, route, request)).await?,
        };
        let checked = match rate_limit::book_sending(route, booked.take(), latest) {
            Ok(None) => check_before_sending(call, route, request, &lease),
            Ok(Some(due)) => {
                // The connection would grow old during the wait, and another call can use it meanwhile.
                lease.release_unused();
                Box::pin(rate_limit::until_booked(call, route, request, due)).await;
                booked = Some(due);
                continue;
            }
            Err(error) => Err(error),
        };
        let message = match checked {
            Ok(message) => message,
            Err(error) => {
                lease.release_unused();
                return Err(error);
            }
        };
        about_to_send(call);
        let origin = lease.origin();
        let sent = match lease {
            Lease::Http1(lease) => send::http1(call, route, lease, message, request).await,
            // This is boxed so that HTTP/1.1 calls don't carry its state.
            Lease::Http2(lease) => Box::pin(send::http2(call, route, lease, message, request)).await,
        };
        tell_pool(route, origin, &sent);
        let error = match sent {
            Ok((head, body)) => match hold::hold(call, route, head, body).await {
                Ok(response) => return Ok(response),
                Err(error) => error,
            },
            Err(NoResponse::MaybeSent(error)) => error,
            Err(not_processed) => {
                call.delivery.not_processed();
                replace_connection(request, &not_processed, origin.is_new_connection())?;
                continue;
            }
        };
        if is_connections_fault(&error) {
            route.upstream.pool.close_silent_since(started);
        }
        return Err(error);
    }
}

/// Tells the pool whether the connection worked, so that it learns for how long a connection may be idle.
fn tell_pool(route: &Route, origin: LeaseOrigin, sent: &Result<(Parts, UpstreamBody), NoResponse>) {
    match sent {
        // Some servers write a 408 as they close an idle connection, and it may have crossed our request.
        Ok((head, _)) if head.status == StatusCode::REQUEST_TIMEOUT => {
            route.upstream.note_loss(origin, Loss::RequestTimeout)
        }
        Ok(_) => route.upstream.note_response(origin),
        Err(NoResponse::MaybeSent(error)) if is_connections_fault(error) => {
            let loss = if error.code() == Code::ConnectionLost { Loss::Ended } else { Loss::Silence };
            route.upstream.note_loss(origin, loss);
        }
        Err(_) => {}
    }
}

/// Returns whether a connection that had silently died could have caused the error.
fn is_connections_fault(error: &Error) -> bool {
    error.code() != Code::BadResponse && error.counts_as == CallOutcome::Failure
}

/// Decides whether a request that was not processed may try another connection within the same attempt.
fn replace_connection(request: &mut OutgoingRequest, cause: &NoResponse, was_new: bool) -> Result<(), ErrorKind> {
    match cause {
        NoResponse::CertificateRefused => Err(ErrorKind::TlsFailed),
        NoResponse::HandedBack if was_new => Err(ErrorKind::ClosedAtOnce),
        NoResponse::StreamRefused if request.refused_streams == FREE_REFUSALS || request.message.is_none() => {
            Err(ErrorKind::StreamRefused)
        }
        NoResponse::StreamRefused => {
            request.refused_streams += 1;
            request.waited_until(clock::now());
            Ok(())
        }
        _ => Ok(()),
    }
}

async fn connect(call: &mut Call, route: &Route, request: &mut OutgoingRequest) -> Result<Lease, Error> {
    call.trace.wait(Wait::Connect);
    let version = call.upstream_version(route);
    call.caller.proxy.make_room_to_connect(version.connection_memory());
    let lease = loop {
        let began = clock::read();
        match connect_once(call.caller.worker, route, version, request.deadline).await {
            // The gateway may have given up on the connection while breakerd itself was frozen, so it gets another chance.
            // A time limit needs no such allowance, because its clock stands still in a pause.
            Err(error)
                if !matches!(error.kind, ErrorKind::ConnectTimedOut | ErrorKind::QueuedToConnect)
                    && clock::read().paused_since(began).as_millis() > 100 => {}
            connected => break connected?,
        }
    };
    call.trace.end_wait();
    request.waited_until(clock::now());
    Ok(lease)
}

async fn connect_once(worker: usize, route: &Route, version: Version, deadline: Moment) -> Result<Lease, Error> {
    let start = deadline.saturating_sub(route.config.timeout);
    let mut lease = route.upstream.connect(worker, version, start, deadline).await?;
    // If we find the connection closed now, we know that the close came before the request.
    if lease.origin().is_new_connection()
        && let Lease::Http1(lease) = &mut lease
        && !lease.connection.is_usable()
    {
        const EVENT: &str = "the upstream closed a new connection";
        match &lease.connection.ended_by {
            Some(cause) => route.upstream.log_cause(EVENT, cause),
            None => route.upstream.log_cause(EVENT, &std::io::Error::from(std::io::ErrorKind::UnexpectedEof)),
        }
        return Err(ErrorKind::ClosedAtOnce.into());
    }
    Ok(lease)
}

/// Makes the last checks before the first byte, and returns the message to send.
fn check_before_sending(
    call: &mut Call,
    route: &Route,
    request: &mut OutgoingRequest,
    lease: &Lease,
) -> Result<Request<Payload>, Error> {
    let now = request.now;
    let is_first = call.delivery.attempt_count() == 1;
    if call.caller_has_left() {
        return Err(ErrorKind::CallerLeft.into());
    }
    if call.caller.signals.has(Signal::CutOff) {
        return Err(ErrorKind::TooManyCalls.into());
    }
    if now + call.delivery.time_needed(route.config.timeout) >= request.deadline {
        return Err(ErrorKind::ConnectTimedOut.into());
    }
    if let Some(permit) = call.permit.as_mut().filter(|_| request.has_waited) {
        if is_first {
            route.confirm(permit, now)?;
        } else if !route.may_retry(permit, now) {
            return Err(ErrorKind::CircuitOpen.into());
        }
    }
    // h2 never hands a request back, so a refused stream can be replaced only from a copy.
    let keeps_copy = matches!(lease, Lease::Http2(_)) || call.delivery.may_be_repeated(&route.config.retry);
    let message = if keeps_copy { request.message.clone() } else { request.message.take() };
    let mut message = message.ok_or(ErrorKind::ConnectionLost)?;
    if let Some(grpc) = call.grpc {
        grpc.reduce_timeout(message.headers_mut(), !is_first || request.refused_streams > 0, now);
    }
    Ok(message)
}

/// Counts the request as sent before its first byte, so that it is never sent without being known to be.
fn about_to_send(call: &mut Call) {
    if let Some(read) = call.write.as_ref().filter(|_| !call.delivery.is_write() && !call.delivery.maybe_sent()) {
        call.caller.proxy.journal.note_read_sent(read);
    }
    call.delivery.about_to_send();
}

/// Waits out the backoff and the rate limits. Returns the time at which the next attempt starts, if there is to be one.
async fn wait_to_retry(call: &mut Call, route: &Route, request: &OutgoingRequest) -> Option<Moment> {
    let permit = call.permit.as_ref().filter(|_| request.message.is_some())?;
    let now = clock::now();
    let wait = route.ask_to_retry(permit, now, |circuit_closed, budget_has_room| {
        let conditions = Conditions {
            timeout: route.config.timeout,
            time_left: request.deadline.saturating_sub(now),
            caller_waits: !call.caller_has_left(),
            circuit_closed,
            budget_has_room,
            jitter: fastrand::f64(),
        };
        call.delivery.next_attempt(&route.config.retry, &conditions)
    })?;
    tracing::debug!(route = &*route.config.name, after = ?call.delivery, wait_ms = wait.as_millis() as u64, "retrying");
    call.trace.wait(Wait::Backoff);
    tokio::time::sleep(wait).await;
    call.trace.wait(Wait::RateLimit);
    let now = clock::now();
    let now = rate_limit::take_tokens(route, halfway(request.deadline, now), now).await.ok()?;
    (!call.caller_has_left() && route.may_retry(permit, now)).then_some(now)
}

fn trace_result(call: &mut Call, result: &Result<HeldResponse, Error>) {
    let streams = result.as_ref().is_ok_and(|response| response.rest.is_some());
    call.trace.end_attempt(streams, || match result {
        Ok(HeldResponse { head, summary, .. }) => SpanEnd {
            status: Some(head.status.as_u16()),
            grpc_status: summary.grpc_status,
            error: None,
            outcome: summary.call_outcome(),
        },
        Err(error) => SpanEnd {
            status: None,
            grpc_status: None,
            error: (error.kind != ErrorKind::Cancelled).then(|| error.code()),
            outcome: error.counts_as,
        },
    });
}
