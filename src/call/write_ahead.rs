//! Phase 4: record a write in the journal before its first byte, so that no crash can hide that it was sent.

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
    let Some(write) = call.write.as_ref().filter(|_| call.delivery.is_write()) else { return Ok(()) };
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
    }
    Ok(())
}

/// Returns what the configuration says about how this route's gateway treats idempotency keys.
pub fn key_rules(route: &Route) -> KeyRules {
    KeyRules { lifetime: route.upstream.config.key_lifetime, resends: route.config.resend_writes_with_header.is_some() }
}
