//! Phase 3: decide whether a call may go to the gateway, and when. Nothing here sends a byte.

use std::pin::pin;
use std::time::Duration;

use super::error::{Error, ErrorKind};
use super::rate_limit;
use super::request::OutgoingRequest;
use super::request_body::RequestBody;
use super::signals::Signal;
use super::state::Call;
use crate::policy::breaker::{CallIdentity, Step};
use crate::policy::memory::{GATEWAY_SIDE, ORDINARY};
use crate::policy::{Moment, halfway};
use crate::route::Route;
use crate::telemetry::trace::Wait;
use crate::upstream::Version;
use crate::{clock, memory};

/// Returns once the call has its memory, its whole request, its deadline and its permit.
pub async fn admit(
    call: &mut Call,
    route: &Route,
    mut identity: CallIdentity,
    request: &mut OutgoingRequest,
    body: &mut RequestBody,
) -> Result<(), Error> {
    // This early check refuses a call without waiting for its body. The permit below is the real decision.
    route.arrive(&identity, if body.was_polled { clock::now() } else { call.record.started.now })?;
    reserve_memory(call, route)?;
    body.read(call, route, request).await?;
    call.caller.signals.raise(Signal::RequestRead);

    let mut now = clock::now();
    request.deadline = call.caller.proxy.deadline(route.config.timeout, now).ok_or(ErrorKind::Stopping)?;
    let latest = halfway(request.deadline, now);
    // The token comes before the permit, or the breaker would take this wait for the gateway's latency.
    if !route.rate_limits.is_empty() {
        call.trace.wait(Wait::RateLimit);
        now = Box::pin(rate_limit::take_tokens(route, latest, now)).await?;
    }
    // The breaker lets a call wait on a silent gateway for half of this, which is the time until `latest`.
    identity.timeout = Some(latest.saturating_sub(now) * 2);
    let permit = route.admit(identity, call.caller.signals.clone(), now);
    let permit = permit.inspect_err(|_| rate_limit::give_back(&route.rate_limits, now))?;
    request.now = now;
    if call.permit.insert(permit).circuit.must_wait() {
        call.trace.wait(Wait::Silence);
        request.waited_until(Box::pin(wait_on_silence(call, route, latest)).await?);
    }
    call.caller.proxy.reclaim_spare_permits();
    Ok(())
}

/// Reserves what the call needs beyond its HTTP/1.1 connections, which have reserved room for an ordinary call.
fn reserve_memory(call: &mut Call, route: &Route) -> Result<(), Error> {
    call.memory.has_large_head = call.head_size > ORDINARY;
    // A large head is in memory three times: as read, as a copy for a retry, and in the buffer that is written.
    let head = if call.memory.has_large_head { 3 * call.head_size } else { 0 };
    let stream_window = if call.upstream_version(route) == Version::Http1 { 0 } else { GATEWAY_SIDE };
    if head + stream_window > 0 {
        call.caller.proxy.reserve(&mut call.memory.reservation, head + stream_window)
    } else if call.caller.proxy.make_room(|| !memory::is_full()) {
        Ok(())
    } else {
        Err(ErrorKind::OutOfMemory.into())
    }
}

/// Holds the call back, unsent, while the gateway is silent. Returns the time at which it may go on.
async fn wait_on_silence(call: &mut Call, route: &Route, latest: Moment) -> Result<Moment, Error> {
    let began = clock::now();
    let _counted = route.live.count_waiting();
    call.record.waited = Some(Duration::ZERO);
    // The token would be stale after the wait, and all the calls that had waited would pass the limit together.
    rate_limit::give_back(&route.rate_limits, began);
    let waited = until_silence_ends(call, route, latest).await;
    call.record.waited = Some(clock::now().saturating_sub(began));
    waited
}

async fn until_silence_ends(call: &mut Call, route: &Route, latest: Moment) -> Result<Moment, Error> {
    let signals = &call.caller.signals;
    loop {
        let permit = call.permit.as_mut().filter(|_| !signals.has(Signal::CallerLeft)).ok_or(ErrorKind::CallerLeft)?;
        let mut news = pin!(route.live.wake_waiting.notified());
        news.as_mut().enable();
        let mut now = clock::now();
        let mut step = route.next_step(permit, now);
        if step == Step::Send {
            // The token comes first, or the breaker would take this wait for the gateway's latency.
            now = rate_limit::take_tokens(route, latest, now).await?;
            step = route.proceed(permit, signals.clone(), now);
            if step != Step::Send {
                rate_limit::give_back(&route.rate_limits, now);
            }
        }
        match step {
            Step::Send => return Ok(now),
            Step::Refuse(blocked) => return Err(blocked.into()),
            // When a caller leaves, its call moves to a task of its own and is polled again, so this notices.
            Step::WaitUntil(moment) => drop(clock::before(moment, signals.unless(Signal::CallerLeft, news)).await),
        }
    }
}
