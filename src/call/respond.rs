//! Phase 6: make the response that the caller gets, and say in it what became of the payment.

use hyper::HeaderMap;
use hyper::header::{HeaderName, HeaderValue};

use super::error::{Error, ErrorKind};
use super::hold::HeldResponse;
use super::proxy::Proxy;
use super::request::HeaderScan;
use super::state::Call;
use super::write_ahead;
use crate::journal::{KeyRules, Lookup};
use crate::policy::code::{Code, Verdict};
use crate::policy::health::CallOutcome;
use crate::policy::limits::Limit;
use crate::policy::outcome::{Receipt, WriteOutcome};
use crate::telemetry::trace::Wait;

/// Prepares the gateway's own response for the caller.
pub async fn relay(call: &mut Call, mut response: HeldResponse) -> HeldResponse {
    call.record.status = Some(response.head.status.as_u16());
    call.note_response(&mut response.head.headers);
    if response.rest.is_none() {
        end_entry_in_fleet(call).await;
    }
    response
}

/// Makes the response for one of breakerd's own errors.
pub async fn refuse(call: &mut Call, mut error: Error) -> HeldResponse {
    if error.code() == Code::Overloaded {
        call.caller.proxy.reclaim_permits();
    }
    if error.kind == ErrorKind::Cancelled {
        // Nobody will read this response, and nothing went wrong that should be counted.
    } else if call.delivery.outcome(Receipt::Received) == WriteOutcome::NotSent {
        error.limit = limit_reached(call, error.kind);
        error.warn_if_overloaded(call.route.as_ref().map(|route| &*route.config.name));
        end_entry_in_fleet(call).await;
        call.trace.wait(Wait::Journal);
        let mut earlier = error.lookup();
        if error.verdict == Verdict::NotSent {
            earlier = earlier_calls(call).await;
            error = error.counting(earlier);
        }
        if earlier != Lookup::New {
            Box::pin(list_refusal(call, earlier)).await;
        }
        // A caller that left before anything was tried hears no error, so none is counted.
        if error.counts_as != CallOutcome::Ignored || !call.caller_has_left() {
            call.record.status = Some(error.code().status());
            call.note_error(error);
        }
    } else {
        // Whatever went wrong last, an attempt was sent, so the error must not say otherwise.
        if error.verdict == Verdict::NotSent {
            error = ErrorKind::ConnectionLost.into();
        }
        call.record.status = Some(error.code().status());
        call.note_error(error);
        end_entry_in_fleet(call).await;
    }
    let route = call.route.as_ref().map_or("null", |route| &route.json_name);
    let (head, held) = if call.grpc.is_some() { error.grpc_response() } else { error.response(route) }.into_parts();
    HeldResponse { head, summary: Default::default(), held, rest: None }
}

/// Returns the limit that an operator would have to raise to avoid this kind of error, if there is one.
fn limit_reached(call: &Call, kind: ErrorKind) -> Option<Limit> {
    let proxy = &call.caller.proxy;
    Some(match kind {
        ErrorKind::RouteFull => Limit::MaxInFlight(call.route.as_ref()?.config.max_in_flight?),
        ErrorKind::RouteHasItsShare | ErrorKind::TooManyCalls => proxy.limit_on_calls(),
        ErrorKind::TooManyConnections => proxy.limits().callers.limit,
        ErrorKind::TooMuchBuffered | ErrorKind::BodyNeverFits => proxy.limits().buffered.limit,
        ErrorKind::OutOfMemory | ErrorKind::TooManyClaims => proxy.limits().max_memory(),
        ErrorKind::QueuedToConnect => Limit::Timeout(call.route.as_ref()?.config.timeout),
        _ => return None,
    })
}

/// Completes the error for a request whose head never arrived whole, or is not valid HTTP.
///
/// `bytes` is what was read of the head. If an idempotency key can be made out in it, earlier calls with that key count.
pub async fn refuse_unparsed(proxy: &Proxy, kind: ErrorKind, bytes: &[u8]) -> Error {
    let header = |line: &[u8]| {
        let (name, value) = line.split_at(line.iter().position(|&byte| byte == b':')?);
        Some((HeaderName::from_bytes(name).ok()?, HeaderValue::from_bytes(value[1..].trim_ascii()).ok()?))
    };
    // hyper accepts 100 headers at most.
    let headers: HeaderMap = bytes.split(|&byte| byte == b'\n').filter_map(header).take(100).collect();
    let keys = HeaderScan::of(&headers, None).keys.hashes;
    let error = Error::from(kind);
    proxy.unrouted.errors[error.code() as usize].add(1);
    error.counting(proxy.journal.look_up(&proxy.journal.describe_keys(keys), KeyRules::default()).await)
}

/// Ends the journal entry if its outcome is decided, and waits until the fleet has that. The caller may take a doubt or
/// a freed key straight to another replica, which must know of it by then.
async fn end_entry_in_fleet(call: &mut Call) {
    if let Some(confirmation) = call.end_entry_if_decided() {
        call.trace.wait(Wait::Journal);
        Box::pin(confirmation.wait()).await;
    }
}

/// Puts a refused write on the list of doubts if that is needed. Its caller is told `unknown`, and will wait to hear more.
async fn list_refusal(call: &Call, earlier: Lookup) {
    let is_told = call.delivery.is_write() && call.route.is_some() && !call.caller_has_left();
    let write = call.write.as_ref().filter(|_| is_told);
    if let Some(confirmation) = write.and_then(|write| call.caller.proxy.journal.list_refusal(write, earlier)) {
        confirmation.wait().await;
    }
}

/// Returns what the journal knows about earlier calls with this call's idempotency keys.
async fn earlier_calls(call: &Call) -> Lookup {
    let journal = &call.caller.proxy.journal;
    match &call.write {
        Some(read) if !call.delivery.is_write() => journal.look_up_read(read),
        Some(_) if call.is_key_unread => Lookup::Unchecked,
        Some(write) => {
            journal.look_up(write, call.route.as_deref().map(write_ahead::key_rules).unwrap_or_default()).await
        }
        None => Lookup::New,
    }
}
