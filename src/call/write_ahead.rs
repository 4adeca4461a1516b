//! Phase 4: record a write in the journal before its first byte, so that no crash can hide that it was sent.

use std::future::poll_fn;
use std::pin::pin;
use std::task::{Context, Poll};
use std::time::Duration;

use super::error::Error;
use super::request::OutgoingRequest;
use super::state::Call;
use super::{checks, rate_limit};
use crate::clock;
use crate::journal::{KeyRules, Refusal};
use crate::policy::halfway;
use crate::policy::outcome::WriteOutcome;
use crate::route::Route;
use crate::telemetry::trace::Wait;

/// A claim that waits for longer than this stops being timed, or the breaker would take the wait for the gateway's.
const BRIEF: Duration = Duration::from_millis(20);

/// Returns once the journal's folder and the fleet have the write. It fails if the write is a repeat that must not be
/// sent. A read passes straight through.
pub async fn record(call: &mut Call, route: &Route, request: &mut OutgoingRequest) -> Result<(), Error> {
    let Some(write) = call.write.as_ref().filter(|_| call.delivery.is_write()) else {
        let_others_catch_up(call.is_http2_caller).await;
        return Ok(());
    };
    call.trace.wait(Wait::Journal);
    let recorded = if write.claim.is_some() {
        Box::pin(record_claim(call, route, request)).await.map(|()| true)
    } else {
        let journal = &call.caller.proxy.journal;
        match journal.begin(write, key_rules(route), call.caller.worker, request.deadline).await {
            Ok(entry) => {
                let must_wait = entry.must_wait();
                journal.until_recorded(call.entry.insert(entry)).await.map(|()| must_wait)
            }
            Err(refusal) => Err(refusal),
        }
    };
    let has_waited = recorded.inspect_err(|_| rate_limit::give_back(&route.rate_limits, request.now))?;
    if has_waited {
        request.waited_until(clock::now());
    } else {
        let_others_catch_up(call.is_http2_caller).await;
    }
    Ok(())
}

/// Records a write that has a claim, which may take seconds.
async fn record_claim(call: &mut Call, route: &Route, request: &OutgoingRequest) -> Result<(), Refusal> {
    let proxy = call.caller.proxy.clone();
    let journal = &proxy.journal;
    // The gateway is left at least half of the route's timeout.
    let latest = halfway(request.deadline, request.now);
    let mut is_timed = true;
    while let Some(write) = call.write.clone() {
        let result = {
            let mut recording = pin!(async {
                let entry = journal.begin(&write, key_rules(route), call.caller.worker, latest).await?;
                journal.until_recorded(call.entry.insert(entry)).await
            });
            match clock::before(request.now + BRIEF, &mut recording).await {
                Some(result) => result,
                None => {
                    if let Some(permit) = call.permit.as_mut().filter(|_| std::mem::take(&mut is_timed)) {
                        route.stop_timing(permit);
                    }
                    recording.await
                }
            }
        };
        if !matches!(result, Err(Refusal::NewScopes)) || clock::now() > latest {
            result?;
            break;
        }
        if let Some(entry) = call.entry.take() {
            journal.end(entry, WriteOutcome::NotSent, None, clock::uptime());
        }
        let checks = checks::checks(call, request, &checks::other_scopes(call)).await;
        call.write = Some(journal.describe_again(&write, checks));
    }
    if let Some(permit) = call.permit.as_mut().filter(|_| !is_timed) {
        route.request_ended(permit, call.caller.signals.clone(), clock::now());
    }
    Ok(())
}

/// Yields once, which is only for speed. HTTP/1.1 calls that arrive together then all do their reading before any does
/// its writing, so each step's code stays in the cache. The wait for the disk has the same effect on other calls.
///
/// tokio's `yield_now` would cost a system call, since it first looks for new events.
async fn let_others_catch_up(is_http2_caller: bool) {
    let mut goes_on = is_http2_caller;
    let yield_once = |context: &mut Context<'_>| {
        if std::mem::replace(&mut goes_on, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    };
    poll_fn(yield_once).await;
}

/// Returns what the configuration says about how this route's gateway treats idempotency keys.
pub fn key_rules(route: &Route) -> KeyRules {
    KeyRules { lifetime: route.upstream.config.key_lifetime, resends: route.config.resend_writes_with_header.is_some() }
}
