//! Phase 4: record a write in the journal before its first byte, so that no crash can hide that it was sent.

use std::future::poll_fn;
use std::task::{Context, Poll};

use super::error::Error;
use super::rate_limit;
use super::request::OutgoingRequest;
use super::state::Call;
use crate::clock;
use crate::journal::KeyRules;
use crate::route::Route;
use crate::telemetry::trace::Wait;

/// Returns once the journal's folder and the fleet have the write. It fails if the write is a repeat that must not be
/// sent. A read passes straight through.
pub async fn record(call: &mut Call, route: &Route, request: &mut OutgoingRequest) -> Result<(), Error> {
    let Some(write) = call.write.as_ref().filter(|_| call.delivery.is_write()) else {
        let_others_catch_up(call.is_http2_caller).await;
        return Ok(());
    };
    let journal = &call.caller.proxy.journal;
    let admitted = request.now;
    let refuse = |lookup| {
        rate_limit::give_back(&route.rate_limits, admitted);
        Error::of_lookup(lookup)
    };
    call.trace.wait(Wait::Journal);
    let entry = call.entry.insert(journal.begin(write, key_rules(route), call.caller.worker).await.map_err(refuse)?);
    let must_wait = entry.must_wait();
    journal.until_recorded(entry).await.map_err(refuse)?;
    if must_wait {
        request.waited_until(clock::now());
    } else {
        let_others_catch_up(call.is_http2_caller).await;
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
