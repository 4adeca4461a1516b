//! Holds each attempt to the rate limits of its route and its upstream.

use std::sync::Arc;

use parking_lot::Mutex;

use super::error::Error;
use super::request::OutgoingRequest;
use super::state::Call;
use crate::clock;
use crate::policy::Moment;
use crate::policy::rate::{LONGEST_WAIT, Limited, ON_TIME, RateLimit};
use crate::route::Route;
use crate::telemetry::trace::Wait;

/// Waits for a token from each limit, and returns the time. It fails at once if a token would come after `latest`.
pub async fn take_tokens(route: &Route, latest: Moment, mut now: Moment) -> Result<Moment, Error> {
    let latest = latest.min(now + LONGEST_WAIT);
    for (index, limit) in route.rate_limits.iter().enumerate() {
        let due = limit.lock().take(latest, now);
        let due = due.inspect_err(|_| give_back(&route.rate_limits[..index], now))?;
        if due > now {
            tokio::time::sleep(due - now).await;
            now = clock::now();
        }
    }
    Ok(now)
}

/// Books the sending of an attempt that has its connection. Returns the booked moment if the attempt must wait for it.
/// `booked` is the moment that it has already waited for, if any.
pub fn book_sending(route: &Route, booked: Option<Moment>, latest: Moment) -> Result<Option<Moment>, Error> {
    if route.rate_limits.is_empty() {
        return Ok(None);
    }
    // A route's own limit is always locked before its upstream's, so two calls can't deadlock here.
    let mut limits: Vec<_> = route.rate_limits.iter().map(|limit| limit.lock()).collect();
    let now = clock::now();
    if booked.is_some_and(|booked| now <= booked + ON_TIME) {
        return Ok(None);
    }
    let due = limits.iter_mut().map(|limit| limit.next_free(now)).fold(now, Moment::max);
    let is_too_late = due > now && due > latest.min(now + LONGEST_WAIT);
    for limit in &mut limits {
        if is_too_late { limit.give_back(now) } else { limit.book(due) }
    }
    if is_too_late { Err(Limited { retry_in: due - now }.into()) } else { Ok((due > now).then_some(due)) }
}

/// Waits for the moment that an attempt has booked. The breaker doesn't take this wait for the gateway's latency.
pub async fn until_booked(call: &mut Call, route: &Route, request: &mut OutgoingRequest, due: Moment) {
    call.trace.wait(Wait::RateLimit);
    if let Some(permit) = &mut call.permit {
        route.stop_timing(permit);
    }
    tokio::time::sleep_until(clock::instant(due)).await;
    call.trace.end_wait();
    request.waited_until(clock::now());
    if let Some(permit) = &mut call.permit {
        route.request_ended(permit, call.caller.signals.clone(), request.now);
    }
}

/// Returns tokens that were just taken, when no attempt will use them.
pub fn give_back(limits: &[Arc<Mutex<RateLimit>>], now: Moment) {
    for limit in limits {
        limit.lock().give_back(now);
    }
}
