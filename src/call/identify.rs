//! Phase 2: find out which payment a request is about, from its idempotency keys, its reference and its tenant.

use std::sync::Arc;

use hyper::Method;
use hyper::header::HeaderValue;

use super::checks;
use super::error::{Error, ErrorKind};
use super::request::OutgoingRequest;
use super::request_body::RequestBody;
use super::state::Call;
use crate::config::{Repeats, RouteConfig};
use crate::http::fields::{self, Absent, Field, Message};
use crate::http::sensitive::{self, Sensitive};
use crate::journal::{Checks, MAX_REFERENCE_CHARS, RequestFacts, Scope, shortened, unquoted};
use crate::key::KeyHash;
use crate::policy::breaker::{CallIdentity, Tenant};
use crate::route::Route;
use crate::telemetry::trace::Wait;
use crate::telemetry::{NamedField, Unread};

/// Only this much of a value is searched for card data. That is far more than is kept, and bounds the time it takes.
const SEARCHED_BYTES: usize = 4096;

/// The values of the fields that a route names, as the caller sent them.
#[derive(Default)]
struct FieldValues {
    key: Option<String>,
    is_key_unreadable: bool,
    reference: Option<String>,
    tenant: Option<String>,
    /// This is the value of the field that the route's `when` tests.
    action: Option<String>,
}

/// Describes the request to the journal, and returns its route and what the breaker needs to know about it.
///
/// A request that is about to be refused is described too, because its refusal must count earlier calls with its key.
pub async fn identify<'a>(
    call: &mut Call,
    route: &'a Result<Arc<Route>, Error>,
    request: &mut OutgoingRequest,
    body: &mut RequestBody,
) -> Result<(&'a Route, CallIdentity), Error> {
    call.trace.wait(Wait::Upload);
    let scopes = checks::other_scopes(call);
    let route = match (route, call.caller.refusal) {
        (Ok(_), Some(refusal)) => Err(refusal.into()),
        // Otherwise the body is read after admission, so that a refusal costs no upload.
        (Ok(route), None) if needs_body(call, route, &scopes) => {
            Box::pin(body.read(call, route, request)).await.map(|()| &**route)
        }
        (Ok(route), None) => Ok(&**route),
        (Err(error), _) => Err(*error),
    };
    let values = read_fields(call, request, route.is_ok()).await;
    let checks = checks::checks(call, request, &scopes).await;
    let identity = describe(call, request, &values, checks);
    let names_key = |wanted: fn(&Field) -> bool| {
        call.route.as_ref().is_some_and(|route| route.config.idempotency_key.iter().any(wanted))
    };
    let is_key_unread =
        values.is_key_unreadable || route.is_err() && values.key.is_none() && names_key(Field::is_in_body);
    if route.is_ok_and(|route| refuses_repeats(call, &route.config)) {
        // No header may stand in for a named key, because an SDK's own key can be new with each redelivery.
        if values.is_key_unreadable {
            // This request can never have been sent, but a smaller one with the same key may be in doubt.
            call.is_key_unread =
                route.is_ok_and(|route| call.caller.proxy.journal.doubts_on_route(&route.config.name).is_some());
            return Err(ErrorKind::KeyUnreadable.into());
        } else if values.key.is_none() && names_key(|_| true) {
            return Err(ErrorKind::NamedKeyMissing.into());
        } else if call.record.key.is_none() {
            return Err(ErrorKind::NoKey.into());
        }
    }
    call.is_key_unread = is_key_unread;
    Ok((route?, identity))
}

/// Returns whether a field is in the body. A gRPC request may be a stream with no end, so its body is never searched.
fn needs_body(call: &Call, route: &Route, other_scopes: &[Arc<Scope>]) -> bool {
    let mut fields = named_fields(&route.config).chain(other_scopes.iter().flat_map(|scope| scope.fields()));
    fields.any(Field::is_in_body) && !RequestBody::may_stream(call, route)
}

fn named_fields(route: &RouteConfig) -> impl Iterator<Item = &Field> {
    [&route.idempotency_key, &route.reference, &route.tenant]
        .into_iter()
        .flatten()
        .chain(route.when.as_ref().map(|when| &when.field))
}

fn refuses_repeats(call: &Call, route: &RouteConfig) -> bool {
    route.repeats == Repeats::Refuse && call.delivery.is_write()
}

/// Reads the route's fields. Those that a write lacks are counted, unless its body never arrived.
async fn read_fields(call: &Call, request: &OutgoingRequest, has_body: bool) -> FieldValues {
    let route = call.route.as_ref().filter(|route| named_fields(&route.config).next().is_some());
    let (Some(route), Some(sent)) = (route, &request.message) else { return FieldValues::default() };
    let target = request.callers_target.as_ref().unwrap_or(sent.uri());
    let find = |route: &Arc<Route>, message: &Message<'_>| {
        let RouteConfig { idempotency_key, reference, tenant, when, .. } = &route.config;
        let action = when.as_ref().and_then(|when| message.first(&when.field));
        ([idempotency_key, reference, tenant].map(|fields| message.first_of(fields)), action)
    };
    let ([key, reference, tenant], action) =
        fields::read(sent.headers(), Some(target), &sent.body().data, route, find).await;
    let count = |name, fields: &[Field], value: Result<String, Absent>| {
        let cause = match value {
            Err(Absent::BodyUnreadable) => Some(Unread::Unreadable),
            // Most platforms make their own payments with no tenant, so that is not worth counting.
            Err(Absent::Missing) if !fields.is_empty() && name != NamedField::Tenant => Some(Unread::Missing),
            _ => None,
        };
        if let Some(cause) = cause.filter(|_| has_body && call.delivery.is_write()) {
            route.live.counters.count_unread_field(&route.config.name, name, cause);
        }
        value
    };
    let key = count(NamedField::IdempotencyKey, &route.config.idempotency_key, key);
    FieldValues {
        is_key_unreadable: key == Err(Absent::BodyUnreadable),
        key: key.ok(),
        reference: count(NamedField::Reference, &route.config.reference, reference).ok(),
        tenant: count(NamedField::Tenant, &route.config.tenant, tenant).ok(),
        action,
    }
}

/// Fills in the call's record and its description for the journal, and returns what the breaker needs.
fn describe(
    call: &mut Call,
    request: &mut OutgoingRequest,
    values: &FieldValues,
    checks: Option<Box<Checks>>,
) -> CallIdentity {
    let mut keys = std::mem::take(&mut request.keys.hashes);
    // The named key goes first, since an SDK may add a key of its own that is new with each redelivery.
    if let Some(hash) = values.key.as_ref().map(|key| KeyHash::of(key.as_bytes())) {
        keys.retain(|&other| other != hash);
        keys.insert(0, hash);
    }
    call.record.key = keys.first().copied();
    call.record.reference = values.reference.as_ref().and_then(|text| safe_to_keep(call, NamedField::Reference, text));
    call.record.tenant = values.tenant.as_ref().and_then(|text| safe_to_keep(call, NamedField::Tenant, text));

    let journal = &call.caller.proxy.journal;
    let key = values.key.as_ref().map(String::as_bytes).or(request.keys.first.as_ref().map(HeaderValue::as_bytes));
    call.write = match call.route.as_ref().zip(request.message.as_ref()) {
        _ if keys.is_empty() && !call.delivery.is_write() => None,
        None => Some(journal.describe_keys(keys)),
        Some((route, sent)) => {
            let target = request.callers_target.as_ref().unwrap_or(sent.uri());
            Some(journal.describe(RequestFacts {
                route: &route.config.name,
                upstream: route.upstream_hash,
                replica: &route.replica,
                method: sent.method(),
                method_name: call.record.method,
                path: target.path(),
                query: target.query().filter(|_| route.config.get_is_write && sent.method() == Method::GET),
                action: values.action.as_deref().map(unquoted),
                headers: sent.headers(),
                keys,
                claimed_key: key.filter(|_| refuses_repeats(call, &route.config)),
                reference: call.record.reference.clone(),
                tenant: call.record.tenant.clone(),
                whole_tenant: values.tenant.as_deref(),
                trace_id: call.record.trace_id,
                arrived: call.record.started.uptime,
                keep: route.config.keep,
                checks,
            }))
        }
    };
    let tenant = values.tenant.as_ref().map(|whole| Tenant {
        id: KeyHash::of(whole.as_bytes()).0,
        name: call.record.tenant.clone().unwrap_or_else(|| "(dropped)".into()),
    });
    CallIdentity { key: call.record.key.map(|key| key.0), tenant, timeout: None }
}

/// Returns the text as it may be stored and logged, or `None` if it could hold card data.
fn safe_to_keep(call: &Call, field: NamedField, text: &str) -> Option<Arc<str>> {
    if let Some(found) = sensitive::find(&text[..text.floor_char_boundary(SEARCHED_BYTES)]) {
        let cause = if found == Sensitive::Document { Unread::Document } else { Unread::CardNumber };
        let route = call.route.as_ref()?;
        route.live.counters.count_unread_field(&route.config.name, field, cause);
        None
    } else {
        Some(shortened(text, MAX_REFERENCE_CHARS))
    }
}
